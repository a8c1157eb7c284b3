/* inflow.h: whether bytes are coming in on one of libzmq's connections.
 *
 * libzmq shows only whole messages, and on a slow link one takes seconds. The kernel knows more. */
#ifndef PACE_COMMON_NET_INFLOW_H
#define PACE_COMMON_NET_INFLOW_H

#include "common/util/util.h"

/* Zeroed while it follows no connection. */
struct inflow {
    int fd;
    uint64_t cookie;   /* Tells the socket from a later one with the same descriptor. */
    uint64_t received; /* At the last look, or 0 if a message has come since. */
};

/* A message has come on `fd`, which stays libzmq's. */
void inflow_follow(struct inflow *inflow, int fd);

/* Whether more has come since the last call, with no message in between. */
bool inflow_has_moved(struct inflow *inflow);

#endif

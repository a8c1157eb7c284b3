/* inflow.h: detects bytes arriving on one of libzmq's connections, as a sign of life. libzmq shows
 * only whole messages, which take seconds on a slow link, so this asks the kernel. */
#ifndef PACE_COMMON_NET_INFLOW_H
#define PACE_COMMON_NET_INFLOW_H

#include "common/util/util.h"

/* Zeroed while it follows no connection. */
struct inflow {
    int fd;
    uint64_t cookie;   /* Tells the socket from a later one with the same descriptor. */
    uint64_t received; /* Bytes at the last look, or 0 if a message has come since. */
};

/* A message has come on `fd`, which stays libzmq's. */
void inflow_follow(struct inflow *inflow, int fd);

/* Whether more has come since the last call, with no message in between. */
bool inflow_has_moved(struct inflow *inflow);

#endif

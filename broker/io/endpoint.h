/* endpoint.h: a node's addresses: its coordinator's, the one that it listens on, and the one that
 * it advertises to peers. */
#ifndef PACE_BROKER_IO_ENDPOINT_H
#define PACE_BROKER_IO_ENDPOINT_H

#include "broker/io/main.h"
#include "common/net/net.h"

struct endpoint {
    struct address coord, bound; /* Numeric. */
    struct node_order order;     /* Whom to follow. Without a place, only its address is set. */
    struct address_text advertised;
    uint64_t token;
    struct net_socket *listener; /* The caller closes it. */
};

/* Waits for the coordinator, and then listens for peers. Returns an exit status, or -1 to go on.
 * One of the `signals` that stop a node ends the wait. */
int endpoint_find(struct endpoint *endpoint, const struct node_options *options, struct net *net,
                  int signals, struct error *error);

#endif

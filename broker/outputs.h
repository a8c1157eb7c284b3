/* outputs.h: answers to the text that clients ask a node for, through the coordinator. They concern
 * files and processes only, so the broker never sees them. */
#ifndef PACE_OUTPUTS_H
#define PACE_OUTPUTS_H

#include "broker/children.h"
#include "common/net.h"

/* The node's own `paceline doctor`. One runs at a time. */
struct checkup {
    uint64_t client;
    int fd; /* -1 once it has ended. */
    char *text;
    uint64_t asked_at_ms;
};

struct outputs {
    const struct node_options *options;
    struct children *children;
    struct checkup checkup; /* Zeroed before the first. */
};

void outputs_answer(struct outputs *outputs, const struct output *request,
                    struct net_socket *coord);
void outputs_clear(struct outputs *outputs);

#endif

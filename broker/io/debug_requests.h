/* debug_requests.h: answers `paceline logs`, `stack` and `doctor`, whose requests the coordinator
 * forwards. They concern only files and processes, so the state machine never sees them. */
#ifndef PACE_BROKER_IO_DEBUG_REQUESTS_H
#define PACE_BROKER_IO_DEBUG_REQUESTS_H

#include "broker/io/children.h"
#include "common/net/net.h"

/* The node's own `paceline doctor`. One runs at a time. */
struct checkup {
    uint64_t client;
    int fd; /* The pipe from its process, or -1 once that has ended. */
    char *text;
    uint64_t asked_at_ms;
};

struct debug_requests {
    const struct node_options *options;
    struct children *children;
    struct checkup checkup; /* Zeroed before the first. */
};

void debug_requests_answer(struct debug_requests *debug_requests, const struct output *request,
                           struct net_socket *coord);
void debug_requests_clear(struct debug_requests *debug_requests);

#endif

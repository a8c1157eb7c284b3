/* state.h: what has been sent to brokers and clients, and the coordinator's own exit. */
#ifndef PACE_COORD_HANDLERS_STATE_H
#define PACE_COORD_HANDLERS_STATE_H

#include "common/util/util.h"

enum { MAX_STOP_CLIENTS = 16 };

struct node_replies {
    uint64_t answered_ms, plan_sent_ms;
    uint64_t events_acked;
    uint64_t copy_tasks_digest; /* Of the tasks that the last pass gave the node. */
};

/* The parts of a heartbeat reply that are the same for all nodes, and take a pass over them to work
 * out. */
struct reply_cache {
    bool fresh;
    uint64_t patience_ms, staleness, rank_table_digest;
    struct job_beginning beginning;
    uint32_t holders_ready;
};

/* The clients that asked for a stop. They are sent the status once the job has ended. */
struct stop_clients {
    uint64_t items[MAX_STOP_CLIENTS];
    uint32_t items_count;
};

struct shutdown {
    bool closing; /* The last revision of the record has been made. */
    bool exited;
    bool resigns, has_resigned; /* It has been asked to, and has begun its exit. */
    uint64_t resign_by_ms;      /* Unless the nodes that are left all leave. */
};

#endif

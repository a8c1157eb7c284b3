/* state.h: what a broker keeps for its workers' process groups. */
#ifndef PACE_BROKER_COLLECTIVE_STATE_H
#define PACE_BROKER_COLLECTIVE_STATE_H

#include "common/proto/message.h"

/* How many groups a worker has opened with one list of ranks. */
struct open_count {
    uint64_t digest, count;
};

/* A worker's use of process groups in one generation. */
struct group_session {
    /* It changes when the worker's channel closes, so that old tasks get no answer. */
    uint32_t channel;
    bool connected;
    bool orphaned; /* The channel has closed, and how the process has ended is not yet known. */
    uint64_t orphaned_at_ms;
    bool departed, missed; /* It has exited with status 0; an operation has done without it. */
    uint32_t groups, tasks;
    struct open_count *open_counts;
    uint32_t open_counts_count;
    uint64_t stuck_in, ask_at_ms; /* `stuck_in` is the task that it is blocked on, or 0. */
    /* Counts what may unblock a peer: its own calls, and sends accepted for it. */
    uint64_t accepts;
};

struct world;

struct collective_state {
    struct world *world; /* NULL until a group is opened. */
    char *broken;        /* Why groups can complete nothing more in this generation, or NULL. */
    bool missed_packets; /* Packets were dropped that may be for a rank table yet to come. */
    bool missed_chunks;  /* The same, for a group yet to be opened. */
};

#endif

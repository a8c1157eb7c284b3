/* state.h: what a broker keeps for its workers' process groups. */
#ifndef PACE_COLLECTIVE_STATE_H
#define PACE_COLLECTIVE_STATE_H

#include "common/proto/message.h"

/* How many groups of some ranks a worker has opened. */
struct open_count {
    uint64_t digest, count;
};

/* A worker's place in the groups of a round. */
struct group_session {
    uint32_t channel; /* Changes when its link closes. */
    bool connected;
    bool orphaned; /* The link has closed, and how the process has ended is not yet known. */
    uint64_t orphaned_at_ms;
    bool departed, missed; /* It has exited with status 0; an operation has done without it. */
    uint32_t groups, tasks;
    struct open_count *open_counts;
    uint32_t open_counts_count;
    uint64_t stuck_in, ask_at_ms; /* A task, or 0. */
    uint64_t accepts; /* Of others' sends, and its own calls: whatever may free a peer. */
};

struct world;

struct collective_state {
    struct world *world; /* NULL until a group is opened. */
    char *broken;        /* Why groups can complete nothing more in this generation, or NULL. */
    bool missed_packets; /* They may have been for a rank table that has yet to come. */
};

#endif

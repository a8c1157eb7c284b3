/* candidates.h: lists the nodes of a new plan, and ranks the workers that could have a part in
 * it. */
#ifndef PACE_COORD_PLAN_CANDIDATES_H
#define PACE_COORD_PLAN_CANDIDATES_H

#include "coord/context.h"

/* Workers get slots in this order. */
enum priority {
    PRIORITY_ANCHOR, /* The holder that is sure to reach the recovery point. */
    PRIORITY_HOLDER,
    PRIORITY_READY,
    /* The rest get them only if there is nobody else. */
    PRIORITY_RESTING,
    PRIORITY_BEHIND,
    PRIORITY_ABSENT,
    PRIORITY_DRY, /* It can only keep the state until a worker with batches has it. */
    PRIORITY_DRY_AND_ABSENT,
    PRIORITY_NONE,
};

struct candidate {
    struct plan_node *node;
    struct plan_worker *entry;
    const struct worker_heartbeat *heartbeat;
    enum priority priority;
    uint16_t slowness;
    bool reloads, reaches_base, late, had_slots, was_leader, chosen;
    bool is_rank_0; /* It has led before the loop. */
};

struct candidates {
    struct candidate *items;
    uint32_t items_count;
};

/* Fills in the plan's nodes from `arena`, and returns their candidates. The caller frees the
 * items. */
struct candidates candidates_list(const struct coord *coord, struct recovery_point base,
                                  struct plan *plan, struct arena *arena);

/* Marks one candidate as the leader, and returns it. Returns NULL if there is none. */
struct candidate *candidates_choose_leader(struct candidates *candidates, bool among_holders);

#endif

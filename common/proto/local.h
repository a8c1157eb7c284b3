/* local.h: local steps, in which each node trains alone, and the nodes merge now and then.
 *
 * A *round* is the steps from one merge to the next. Only a merge makes a state that has a version,
 * and its RESULT covers the whole round. In between, a worker's state is *unmerged*: it cannot be
 * saved, copied or compared. A worker that is behind the merge's step gets there with empty steps,
 * and one that is beyond it loads a state. Passes that the merge lacks are *owed*, and are computed
 * in later steps (worker/state/owed.h).
 *
 * A local step has the messages of a sync step. In the place of the plan's number they carry one
 * that the broker raises whenever it deals the node's slots anew. */
#ifndef PACE_COMMON_PROTO_LOCAL_H
#define PACE_COMMON_PROTO_LOCAL_H

#include "common/tensor/passes.h"
#include "common/tensor/reduce.h"
#include "common/tensor/wire.h"

struct outer_settings {
    double lr, momentum;
};

/* A plan's part for local steps. It is zeroed in any other job. */
struct local_plan {
    uint32_t steps;                                    /* A round ends at each multiple of this. */
    uint64_t total_steps, steps_per_epoch, first_step; /* As in the spec. */
    struct outer_settings outer;
    enum wire_type wire;
    /* As in struct merge_layout. */
    struct table table;
    uint64_t header_offset, footer_offset;
    /* If not 0, the plan begins by merging the steps that were done under this earlier one. Those
     * of any other may have had the same slots. That merge reaches `unmerged_to` at most. */
    uint32_t unmerged_plan;
    uint64_t unmerged_to;
    bool awaits_holders; /* No round begins until every holder has the base. */
};

/* A worker's part in its node's round. It is zeroed while it has none. */
struct local_progress {
    uint32_t plan;    /* Under which the node got the round's slots. */
    uint64_t done;    /* The step that the results of its local steps lead to. */
    uint64_t entered; /* One more if it has been given slots of the next step. */
    bool is_unmerged;
};

/* From a worker: it does no further step until it is merged. Whatever its broker has sent for a
 * round before it heard this is void, so those messages say how many it had heard. */
struct ask_merge {
    uint64_t step;
    uint32_t asks; /* Counts them. */
};

/* Between brokers: the sender has begun this merge of the plan, with so many steps. */
struct merge_begun {
    uint64_t sequence, step;
};

/* To a worker: its present values are what the node merges. */
struct merge_order {
    uint32_t number, asks;
    bool sends;    /* It answers with a DELTA. */
    bool overlaps; /* It goes on training, and later adds to its values what the merge changes. */
    bool node_overlaps; /* Some of the node's workers do. */
    struct range slots; /* The node's. */
    struct passes passes;
    struct outer_settings outer;
};

struct delta {
    uint32_t number; /* The order's. */
};

extern const struct schema local_plan_schema, local_progress_schema, ask_merge_schema,
    merge_begun_schema, merge_order_schema, delta_schema;

/* Whether an untrusted plan's header and footer are in its table. */
bool local_plan_is_valid(const struct local_plan *plan);

#endif

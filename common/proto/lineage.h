/* lineage.h: names of states, and which of them still stand.
 *
 * The state after `step` steps, and the result that led to it, are named with the plan under
 * which that result was summed. A lineage says which plan that must be for each step:
 *
 *     plan 1 from step 0, plan 3 from step 41      (40,1) and (41,3) stand, (41,1) does not
 *
 * A plan with base b cuts off everything above b. So a name stands exactly while every later plan
 * has a base of at least its step, and a plan number that never got a base changes nothing. */
#ifndef PACE_COMMON_PROTO_LINEAGE_H
#define PACE_COMMON_PROTO_LINEAGE_H

#include "common/util/schema.h"

/* Plans are numbered from 1, so a zeroed name is "no state". */
struct state_version {
    uint64_t step;
    uint32_t plan;
};

/* Older stretches are forgotten. A worker that far behind fetches a copy of the state instead. */
enum { LINEAGE_MAX = 64 };

struct lineage {
    struct state_version *starts; /* The first state of each stretch, oldest first. */
    uint32_t starts_count;
};

extern const struct schema state_version_schema, lineage_schema;

static inline bool versions_equal(struct state_version a, struct state_version b)
{
    return a.step == b.step && a.plan == b.plan;
}

/* Its plan is 0 if the lineage does not reach back that far. */
struct state_version lineage_at(const struct lineage *lineage, uint64_t step);

bool lineage_contains(const struct lineage *lineage, struct state_version name);

/* Goes on from `base` under `plan`. `starts` has room for LINEAGE_MAX. */
void lineage_branch(struct lineage *lineage, struct state_version base, uint32_t plan);

#endif

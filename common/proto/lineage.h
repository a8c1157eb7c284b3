/* lineage.h: versions of the training state, and which are still valid after rollbacks.
 *
 * The version of the state after `step` steps, and of the result that led to it, includes the plan
 * under which that result was summed. A lineage says which plan that must be for each step:
 *
 *     plan 1 from step 0, plan 3 from step 41:    (40,1) and (41,3) are valid, (41,1) is not
 *
 * A plan with base b cuts off everything above b. So a version is valid exactly while every later
 * plan has a base of at least its step, and a plan number that never got a base changes nothing. */
#ifndef PACE_COMMON_PROTO_LINEAGE_H
#define PACE_COMMON_PROTO_LINEAGE_H

#include "common/util/schema.h"

/* Plans are numbered from 1, so a zeroed version means "no state". */
struct state_version {
    uint64_t step;
    uint32_t plan;
};

/* Older entries are forgotten. A worker that far behind fetches a copy of the state instead. */
enum { LINEAGE_MAX = 64 };

struct lineage {
    struct state_version *starts; /* The first version that each plan produced, oldest first. */
    uint32_t starts_count;
};

extern const struct schema state_version_schema, lineage_schema;

static inline bool versions_equal(struct state_version a, struct state_version b)
{
    return a.step == b.step && a.plan == b.plan;
}

/* The valid version at `step`. Its plan is 0 if the lineage does not reach back that far. */
struct state_version lineage_at(const struct lineage *lineage, uint64_t step);

bool lineage_contains(const struct lineage *lineage, struct state_version version);

/* Whether the job has gone back to before this state. One that is older than the lineage stands. */
bool lineage_has_undone(const struct lineage *lineage, struct state_version version);

/* Goes on from `base` under `plan`. `starts` has room for LINEAGE_MAX. */
void lineage_branch(struct lineage *lineage, struct state_version base, uint32_t plan);

#endif

/* mode.h: the decisions that differ between sync steps and parameter servers.
 *
 * The rest of plan/ is the same for both, and calls these. A job of fixed ranks needs none of them,
 * since its plans have no recovery point. */
#ifndef PACE_COORD_PLAN_MODE_H
#define PACE_COORD_PLAN_MODE_H

#include "coord/context.h"
#include "coord/membership/nodes.h"
#include "coord/plan/candidates.h"

/* What must happen before the nodes and workers that want to leave may do so. */
enum handover { MAY_GO, MUST_MOVE_SHARDS, MUST_SAVE };

struct mode_ops {
    /* Whether the current plan no longer fits the workers. */
    bool (*needs_change)(struct coord *coord);
    /* Whether state is on its way between nodes, so that nobody may be let go yet. */
    bool (*is_moving_state)(const struct coord *coord);
    /* Whether steps could go on if this node were excluded. */
    bool (*can_spare)(const struct coord *coord, const struct node *node);

    /* The furthest valid state that those in `filter` can reach. Its plan is 0 if there is none. */
    struct state_version (*furthest_state)(const struct coord *coord, enum filter filter);
    /* The most steps that any member knows to be complete. */
    uint64_t (*furthest_known_step)(const struct coord *coord);
    /* Until when a silent node is waited for while no member has a state. That may be in the
     * past. */
    uint64_t (*await_silent_until)(const struct coord *coord, const struct node *node);
    /* Whether the excluded nodes must be readmitted, because only `without` can be reached without
     * them. */
    bool (*exclusion_loses_work)(struct coord *coord, struct state_version with,
                                 struct state_version without);
    /* It is asked only if `base` is a live state that no checkpoint has. */
    enum handover (*judge_leavers)(const struct coord *coord, struct state_version base);
    /* Whether a stop that was concluded without a save must be checked again after the fence. */
    bool (*stop_is_tentative)(const struct coord *coord);

    /* Gives out the work. Returns whether a save under the old plan may now never complete. */
    bool (*fill_plan)(struct coord *coord, struct recovery_point base,
                      struct candidates *candidates, struct plan *plan, struct arena *arena);
    /* The step at which a filled plan ends, if the job is stopping or `base` has it pause. */
    uint64_t (*choose_stop)(const struct coord *coord, struct recovery_point base,
                            const struct plan *plan);

    /* Ends a stop that cannot be saved. It runs at every advance. */
    void (*advance)(struct coord *coord);
    /* With every worker gone, the incarnation that is to start one to save the state, or 0. */
    uint64_t (*choose_saver)(const struct coord *coord);
    /* Says why steps have stalled. Returns false unless the mode knows the cause. */
    bool (*explain_wait)(const struct coord *coord, struct strbuf *reason);
};

extern const struct mode_ops mode_sync, mode_ps;

const struct mode_ops *mode_of_job(const struct coord *coord);

#endif

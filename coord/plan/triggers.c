#include "coord/plan/triggers.h"

#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/schedule.h"
#include "coord/job/checkpoints.h"
#include "coord/job/lifecycle.h"
#include "coord/job/progress.h"
#include "coord/job/resume.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/plan/mode.h"

static bool members_differ(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    uint32_t found = 0;
    EACH (node, &coord->membership, nodes) {
        bool planned = planned_node(plan, node->name, node->incarnation) != NULL;
        if (node_is_member(node) && !planned)
            return true;
        found += planned && (node_is_member(node) || node->dismissed);
    }
    return found != plan->nodes_count;
}

static bool pause_is_over(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    if (coord->change.current.pause == PAUSE_FOR_RANK &&
        (!coord->streams.lack_rank || coord->change.current.plan.stop_at == 0))
        return true;
    return coord->change.current.pause != NO_PAUSE && newest != NULL &&
           newest->id.state.step >= coord->change.current.plan.stop_at;
}

static bool someone_would_leave(const struct coord *coord)
{
    if (coord->change.current.pause == PAUSE_TO_LEAVE || mode_of_job(coord)->is_moving_state(coord))
        return false;
    EACH (node, &coord->membership, nodes) {
        if (node_is_leaving(node) && !node->dismissed)
            return true;
        for (uint32_t i = 0; node_is_member(node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = planned_current_worker(coord, node, i);
            if (worker->admitted && worker->liveness.retiring &&
                (planned == NULL || !planned->released))
                return true;
        }
    }
    return false;
}

/* A share turns out to be damaged only when it is read. A later save of the same state may also
 * take the place of the checkpoint, which is then pruned. */
static bool source_is_broken(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (newest == NULL || plan->source.shares_count == 0 || coord->job.head > plan->base.step)
        return false;
    if (!saves_equal(newest->id, plan->source.id))
        return true;
    for (uint32_t share = 0; share < plan->source.shares_count; share++) {
        uint64_t holder = plan->source.shares[share].holder;
        if (copy_index_holder(coord, newest, share, holder) != holder)
            return true;
    }
    return false;
}

/* The job is over when the state at which it stops is committed. If that state came from the
 * checkpoint, it must have been read first, or damage would pass for success. */
static void conclude_if_saved(struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    if (plan->shares == 0 || newest == NULL || newest->id.state.step != plan->stop_at ||
        (saves_equal(newest->id, plan->source.id) && !nodes_have_applied(coord, plan->base)))
        return;
    if (plan->stop_at >= progress_total_steps(coord) ||
        (coord->change.current.exhausted && !plan->stopping) ||
        (resume_has_ended(coord) && coord->job.record.early_end.cause == ENDED_BY_STREAMS))
        lifecycle_conclude(coord, JOB_FINISHED, true, NULL);
    else if (coord->change.current.pause == NO_PAUSE)
        lifecycle_conclude(coord, JOB_STOPPED, true, NULL);
}

bool triggers_call_for_change(struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    bool any_member = false;
    bool needs_links = false;
    EACH (node, &coord->membership, nodes) {
        any_member |= node_is_member(node);
        needs_links |= node_is_member(node) && node->heartbeat->grouped;
    }
    if (job_has_ended(plan->outcome) && !any_member)
        return false;
    conclude_if_saved(coord);
    if (coord->change_requested || coord->job.outcome != plan->outcome ||
        coord->job.stopping != plan->stopping || source_is_broken(coord))
        return true;
    /* The program may ask for an earlier stop than the one that an operator has begun. */
    if (!job_has_ended(plan->outcome) && coord->job.stop_at != plan->asked_stop_at)
        return true;
    if (job_has_ended(coord->job.outcome) || (needs_links && !coord->job.started))
        return members_differ(coord);
    if (coord->job.started && mode_of_job(coord)->needs_change(coord))
        return true;
    return coord->job.started &&
           (members_differ(coord) ||
            (coord->streams.exhausted && !coord->change.current.exhausted) ||
            plan->stop_at > max_u64(progress_total_steps(coord), plan->base.step) ||
            pause_is_over(coord) || someone_would_leave(coord) || schedule_needs_change(coord));
}

#include "coord/plan/early_end.h"

#include "coord/job/checkpoints.h"
#include "coord/job/record.h"
#include "coord/job/resume.h"
#include "coord/membership/stream_ranks.h"
#include "coord/policy/streams.h"

static bool all_depart(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (!worker->gone && !worker->liveness.departing && !stream_ranks_is_spare(coord, node))
                return false;
    return streams_have_been_left(coord);
}

/* The workers may have left the loop before a plan could stop them. One that does so has perhaps
 * not applied the step in which it asked. A job with samples has its length to reach, so leaving
 * only pauses it. */
static void follow_stopped(struct coord *coord)
{
    uint64_t saved = checkpoints_saved_step(coord);
    if (saved == 0 || resume_has_ended(coord))
        return;
    if (coord->job.stop_is_final && saved + 1 >= coord->job.stop_at)
        record_set_early_end(coord, (struct early_end){ENDED_BY_STOP, saved});
    else if (coord->job.record.spec.stream && !coord->job.stopping && streams_have_been_left(coord))
        record_set_early_end(coord, (struct early_end){ENDED_BY_LEAVING, saved});
}

void early_end_follow(struct coord *coord, const struct owned_plan *owned)
{
    const struct plan *plan = &owned->plan;
    struct early_end end = {NOT_ENDED};
    /* A worker that departs may yet exit with an error, so the record waits for the job's end. */
    bool departs =
        owned->pause == PAUSE_TO_LEAVE && coord->job.record.spec.stream && !plan->stopping;
    coord->change.all_depart_at = departs && all_depart(coord) ? plan->stop_at : 0;
    if (plan->outcome == JOB_STOPPED && coord->job.outcome == JOB_STOPPED && coord->job.trained)
        follow_stopped(coord);
    if (job_has_ended(plan->outcome) || plan->shares == 0 ||
        (resume_has_ended(coord) && plan->base.step == coord->job.record.early_end.step))
        return;
    if (plan->stopping && coord->job.stop_is_final && plan->stop_at >= coord->job.stop_at &&
        owned->pause == NO_PAUSE)
        end = (struct early_end){ENDED_BY_STOP, plan->stop_at};
    else if (owned->exhausted && !plan->stopping)
        end = (struct early_end){ENDED_BY_STREAMS, plan->stop_at};
    record_set_early_end(coord, end);
}

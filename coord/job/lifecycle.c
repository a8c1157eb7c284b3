#include "coord/job/lifecycle.h"

#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/record.h"
#include "coord/job/runs.h"

void lifecycle_start(struct coord *coord)
{
    ASSERT(!coord->job.started);
    if (!job_has_ended(coord->job.outcome))
        runs_begin(coord);
    record_set_ending(coord, (struct decided_end){JOB_WAITING});
    coord->job.started = coord->job.started_here = true;
    coord->job.started_at_ms = coord->now_ms;
    context_request_change(coord);
}

void lifecycle_request_stop(struct coord *coord)
{
    if (!coord->job.stopping && !job_has_ended(coord->job.outcome))
        events_emit(coord, EVENT_JOB_STOPPING, NULL, NULL, "stopping%s",
                    coord->change.current.plan.shares > 0 ? " after this step, with a checkpoint"
                                                          : "");
    coord->job.stopping = true;
}

void lifecycle_on_signal(struct coord *coord)
{
    coord->job.signalled = true;
    lifecycle_request_stop(coord);
}

void lifecycle_fail_after_stop(struct coord *coord, const char *reason)
{
    xreplace(&coord->job.failure_after_stop, "%s", reason);
}

void lifecycle_conclude(struct coord *coord, enum job_state outcome, bool with_state,
                        const char *reason)
{
    ASSERT(job_has_ended(outcome));
    if (job_has_ended(coord->job.outcome))
        return;
    coord->job.outcome = outcome;
    coord->job.ends_with_state = with_state;
    if (text_is_set(reason))
        coord->job.reason = xformat("%s", reason);
}

void lifecycle_overrule(struct coord *coord, const char *reason)
{
    xreplace(&coord->job.reason, "%s", reason);
    coord->job.outcome = JOB_FAILED;
    coord->job.ends_with_state = false;
    context_wake_now(coord);
}

void lifecycle_reopen(struct coord *coord)
{
    ASSERT(coord->job.outcome == JOB_STOPPED && !job_has_ended(coord->change.current.plan.outcome));
    coord->job.outcome = JOB_WAITING;
}

void lifecycle_resume_ending(struct coord *coord)
{
    const struct decided_end *ending = &coord->job.record.ending;
    if (job_has_ended(ending->outcome))
        lifecycle_conclude(coord, ending->outcome, ending->with_state, ending->reason);
}

void lifecycle_on_heartbeat(struct coord *coord, const struct heartbeat *heartbeat)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    /* The job has gone on without knowing of that stop, and must save what it has done since. */
    if (heartbeat->outcome == JOB_STOPPED && heartbeat->plan < record_last_plan_with_base(coord))
        lifecycle_request_stop(coord);
    else if (job_has_ended(heartbeat->outcome))
        lifecycle_conclude(coord, heartbeat->outcome,
                           heartbeat->outcome != JOB_FAILED && newest != NULL &&
                               newest->id.state.step == heartbeat->head,
                           heartbeat->reason);
    if (text_is_set(heartbeat->failure) && coord->job.outcome != JOB_FAILED)
        lifecycle_overrule(coord, heartbeat->failure);
    coord->job.disowned |= text_is_set(heartbeat->failure);
    coord->job.stop_is_final |= heartbeat->stop_is_final;
    if (heartbeat->wants_stop)
        lifecycle_request_stop(coord);
    if (coord->job.stop_at == 0)
        coord->job.stop_at = heartbeat->stop_at;
    bool has_spec = heartbeat->server.commit_log.state.plan != 0;
    if (has_spec)
        coord->job.started = coord->job.trained = true;
    EACH (worker, heartbeat, workers) {
        if (worker->holds.plan != 0)
            coord->job.started = coord->job.trained = true;
        has_spec |= worker->admitted;
        if (coord->job.first_error == NULL && text_is_set(worker->error))
            coord->job.first_error = xformat("%s", worker->error);
    }
    if (has_spec && coord->job.spec_digest == 0)
        record_settle_spec(coord);
}

void lifecycle_on_plan(struct coord *coord, const struct plan *plan)
{
    coord->job.trained |= plan->shares > 0;
    if (context_has_place(coord) && job_has_ended(plan->outcome))
        record_set_ending(coord, (struct decided_end){plan->outcome, coord->job.ends_with_state,
                                                      coord->job.reason});
    if (job_has_ended(coord->job.outcome) && !coord->job.end_planned) {
        coord->job.end_planned = true;
        coord->job.ended_at_ms = coord->now_ms;
    }
}

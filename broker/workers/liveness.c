#include "broker/workers/liveness.h"

#include "broker/workers/supervisor.h"

/* Once the job has ended, a worker that is stuck in an old step is waited for only this long. */
enum { AFTER_END_MS = 30000 };

uint64_t liveness_quiet_ms(const struct broker *broker, const struct session *session)
{
    return session->busy ? broker->now_ms - session->quiet_since_ms : 0;
}

bool liveness_is_responsive(const struct broker *broker, const struct worker *worker)
{
    return !worker->session.away && !worker->session.is_overdue &&
           liveness_quiet_ms(broker, &worker->session) <= broker->last_reply->patience_ms;
}

bool worker_is_busy(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    return session->mode != NULL && !session->away && session->map_request.ask == NULL &&
           !session->object_wait.waits && session->mode->is_busy(broker, worker);
}

void liveness_on_message(struct worker *worker)
{
    worker->session.busy = worker->session.is_overdue = false;
}

void liveness_track(const struct broker *broker, struct worker *worker)
{
    worker->session.is_overdue |=
        liveness_quiet_ms(broker, &worker->session) > broker->last_reply->patience_ms;
    if (!worker->session.busy)
        worker->session.quiet_since_ms = broker->now_ms;
    worker->session.busy = worker_is_busy(broker, worker);
}

static uint64_t hang_time(const struct broker *broker, const struct worker *worker)
{
    uint64_t since_ms = worker->session.quiet_since_ms;
    uint64_t timeout_ms = broker->last_reply->hang_timeout_ms;
    if (!worker->session.busy || timeout_ms == 0)
        return NEVER;
    if (!job_has_ended(broker->plan->outcome))
        return since_ms + timeout_ms;
    return min_u64(since_ms + timeout_ms,
                   max_u64(since_ms, broker->job_ended_at_ms) +
                       max_u64(AFTER_END_MS, LENIENCE * broker->last_reply->patience_ms));
}

void liveness_end_if_hung(struct broker *broker, struct worker *worker)
{
    if (broker_is_due(broker, hang_time(broker, worker)))
        supervisor_kill_as_hung(broker, worker);
}

void liveness_discount_absence(struct broker *broker, uint64_t absence_ms)
{
    EACH (worker, broker, workers)
        worker->session.quiet_since_ms += absence_ms;
}

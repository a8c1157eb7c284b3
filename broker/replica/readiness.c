#include "broker/replica/readiness.h"

#include "broker/replica/catch_up.h"
#include "broker/replica/replica.h"
#include "broker/workers/liveness.h"
#include "broker/workers/session.h"

/* A follower whose lag has not shrunk in this time gets slots anyway. The job waits for it once. */
enum { LAG_CHECK_MS = 5000 };

static uint64_t lag_of(const struct broker *broker, const struct session *session)
{
    struct state_version applied = session->progress.state;
    if (session->replica.holds.plan == 0 || !lineage_contains(&broker->plan->lineage, applied))
        return NEVER;
    return broker->head - min_u64(broker->head, applied.step);
}

static void track_lag(const struct broker *broker, struct session *session)
{
    session->replica.ready = false;
    session->replica.lag_tracker = (struct lag_tracker){broker->now_ms, lag_of(broker, session)};
}

static bool has_caught_up(struct broker *broker, struct session *session)
{
    struct lag_tracker *lag_tracker = &session->replica.lag_tracker;
    uint64_t lag = lag_of(broker, session);
    if (lag <= CLOSE_ENOUGH || (session->replica.needs_snapshot && lag_tracker->copied) ||
        (session_awaits_state(session) && catch_up_is_outrun(broker)))
        return true;
    if (session_needs_state(session) ||
        !broker_is_due(broker, lag_tracker->since_ms + LAG_CHECK_MS))
        return false;
    bool gains = lag < lag_tracker->lag;
    lag_tracker->since_ms = broker->now_ms;
    lag_tracker->lag = lag;
    return !gains;
}

void readiness_advance(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    if (!session_is_active(session) || session_uses_servers(session) || broker_is_fenced(broker))
        return;
    if (!liveness_is_responsive(broker, worker)) {
        track_lag(broker, session);
    } else if (!session->replica.ready && has_caught_up(broker, session)) {
        session->replica.ready = true;
        heartbeat_soon(broker);
    }
}

void readiness_on_plan(const struct broker *broker, struct worker *worker)
{
    if (worker->session.replica.ready && lag_of(broker, &worker->session) > CLOSE_ENOUGH)
        track_lag(broker, &worker->session);
}

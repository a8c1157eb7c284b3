/* Whether each worker keeps up. Only the coordinator sees who is waiting for whom, so it decides
 * who is late, from the times that are kept here. */
#include "broker/core.h"

enum {
    /* A follower whose lag has not shrunk in this time gets slots anyway. The job waits for it
       once. */
    LAG_CHECK_MS = 5000,
    MOST_DOUBLINGS = 10,
    /* Once the job has ended, a worker that is still stuck in an old step has nothing to add. */
    AFTER_END_MS = 30000,
};

static uint32_t slots_of(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned == NULL ? 0 : range_length(planned->slots);
}

static uint64_t quiet_ms(const struct broker *broker, const struct session *session)
{
    return session->timers.busy ? broker->now_ms - session->timers.quiet_since_ms : 0;
}

bool liveness_is_responsive(const struct broker *broker, const struct worker *worker)
{
    return !worker->session.away &&
           quiet_ms(broker, &worker->session) <= broker->last_reply->patience_ms;
}

bool worker_is_busy(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    if (session->away || session->map_request.ask != NULL)
        return false;
    if (session->served)
        return session->ended || session->snapshots > 0 ||
               ps_client_awaits_worker(&session->ps_client);
    /* Nobody can tell who is holding NCCL up. The round's own deadline ends that. */
    if (session->nccl_rank.reducing)
        return broker->nccl_comm.size == 1;
    return session->ended || session->nccl_rank.host_chunks > 0 || session->nccl_rank.aborting ||
           session->snapshots > 0 || !versions_equal(session->progress.state, session->given) ||
           (session_enters_step_after(session, session->given) &&
            session->delivered < range_length(session->assigned.slots));
}

static bool is_awaited(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    uint32_t slots = slots_of(broker, worker);
    if (slots == 0)
        return false;
    if (broker->head >= broker->plan->stop_at)
        return saves_await(broker, worker);
    return session->assigned.plan != broker->plan->number ||
           session->assigned.state.step != broker->head || session->delivered < slots ||
           session->nccl_rank.reducing || session->nccl_rank.host_chunks > 0 ||
           (session->nccl_rank.offered > 0 && session->snapshots > 0);
}

/* Delivering the same slots again under a new plan does not shorten the wait for the others. */
static void note_delivery(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    struct timers *timers = &session->timers;
    bool last = broker->head >= broker->plan->stop_at;
    struct assign done = last ? (struct assign){.state = session->holds} : session->assigned;
    if (versions_equal(done.state, timers->done.state) &&
        ranges_equal(done.slots, timers->done.slots))
        return;
    timers->done = done;
    timers->done_at_ms = broker->now_ms;
    uint64_t took_ms = max_u64(1, broker->now_ms - timers->assigned_at_ms);
    if (!last)
        timers->pace_ms = timers->pace_ms == 0 ? took_ms : (3 * timers->pace_ms + took_ms) / 4;
    /* The last heartbeat may have called it late. */
    if (last || took_ms > HEARTBEAT_MS / 2)
        heartbeat_soon(broker);
}

void liveness_on_delivery(struct broker *broker, struct worker *worker)
{
    if (slots_of(broker, worker) > 0 && !is_awaited(broker, worker))
        note_delivery(broker, worker);
}

void liveness_on_progress(struct worker *worker)
{
    struct timers *timers = &worker->session.timers;
    if (worker->session.progress.slot_us > 0)
        timers->slot_us[timers->timed_steps++ % SLOT_TIMES] = worker->session.progress.slot_us;
}

/* The median, which a pause now and then does not move. */
static uint64_t usual_slot_us(const struct timers *timers)
{
    uint64_t median = NEVER;
    for (int i = 0; i < SLOT_TIMES; i++) {
        int not_longer = 0;
        for (int k = 0; k < SLOT_TIMES; k++)
            not_longer += timers->slot_us[k] <= timers->slot_us[i];
        if (not_longer > SLOT_TIMES / 2)
            median = min_u64(median, timers->slot_us[i]);
    }
    return timers->timed_steps < SLOT_TIMES ? 0 : median;
}

static uint64_t lag_of(const struct broker *broker, const struct session *session)
{
    struct state_version applied = session->progress.state;
    if (session->holds.plan == 0 || !lineage_contains(&broker->plan->lineage, applied))
        return NEVER;
    return broker->head - min_u64(broker->head, applied.step);
}

static void track_lag(const struct broker *broker, struct session *session)
{
    session->ready = false;
    session->lag_tracker = (struct lag_tracker){broker->now_ms, lag_of(broker, session)};
}

static bool has_caught_up(struct broker *broker, struct session *session)
{
    struct lag_tracker *lag_tracker = &session->lag_tracker;
    uint64_t lag = lag_of(broker, session);
    if (lag <= CLOSE_ENOUGH || (session->needs_snapshot && lag_tracker->copied) ||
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

static void judge_readiness(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    if (!liveness_is_responsive(broker, worker)) {
        track_lag(broker, session);
    } else if (!session->ready && has_caught_up(broker, session)) {
        session->ready = true;
        heartbeat_soon(broker);
    }
}

static void back_off(const struct broker *broker, struct backoff *backoff)
{
    if (broker->now_ms > backoff->until_ms + LENIENCE * backoff->wait_ms + LAG_CHECK_MS)
        backoff->times = 0;
    backoff->wait_ms = broker->last_reply->patience_ms << min_u64(backoff->times++, MOST_DOUBLINGS);
    backoff->until_ms = broker->now_ms + backoff->wait_ms;
    backoff->step = broker->head;
}

void liveness_on_plan(struct broker *broker, struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    if (planned != NULL && planned->benched)
        back_off(broker, &worker->backoff);
    if (session->ready && lag_of(broker, session) > CLOSE_ENOUGH)
        track_lag(broker, session);
}

static uint64_t hang_time(const struct broker *broker, const struct worker *worker)
{
    uint64_t since_ms = worker->session.timers.quiet_since_ms;
    uint64_t timeout_ms = broker->last_reply->hang_timeout_ms;
    if (!worker->session.timers.busy || timeout_ms == 0)
        return NEVER;
    if (!job_has_ended(broker->plan->outcome))
        return since_ms + timeout_ms;
    return min_u64(since_ms + timeout_ms,
                   max_u64(since_ms, broker->job_ended_at_ms) +
                       max_u64(AFTER_END_MS, LENIENCE * broker->last_reply->patience_ms));
}

void liveness_advance(struct broker *broker, struct worker *worker)
{
    struct timers *timers = &worker->session.timers;
    if (!timers->busy)
        timers->quiet_since_ms = broker->now_ms;
    timers->busy = worker_is_busy(broker, worker);
    if (session_is_active(&worker->session) && !worker->session.served && !broker_is_fenced(broker))
        judge_readiness(broker, worker);
    if (broker_is_due(broker, hang_time(broker, worker)))
        supervisor_kill_as_hung(broker, worker);
}

struct liveness liveness_of(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    const struct timers *timers = &session->timers;
    return (struct liveness){
        .away = session->away,
        /* Slots that came back within one step could keep that step from ever ending. */
        .resting =
            broker->head == worker->backoff.step || broker->now_ms < worker->backoff.until_ms,
        .retiring = session->retiring,
        .departing = session->departing,
        .dry = session->dry,
        .awaited = is_awaited(broker, worker),
        .has_grace = timers->pace_ms == 0 || session->snapshots > 0 || session->loading ||
                     session->exit_save_until_ms != 0 || session->nccl_rank.aborting,
        .reducing = session->nccl_rank.reducing,
        .quiet_ms = quiet_ms(broker, session),
        .done_ms = broker->now_ms - timers->done_at_ms,
        .pace_ms = timers->pace_ms,
        .slot_us = usual_slot_us(timers),
    };
}

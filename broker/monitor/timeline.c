#include "broker/monitor/timeline.h"

#include "broker/sync/step.h"
#include "broker/transport/link.h"
#include "broker/workers/liveness.h"
#include "broker/workers/session.h"
#include "common/util/xalloc.h"

enum {
    MAX_INTERVALS = 32768,
    /* The marks move on after this much time and this many steps. Half of the time is enough to
     * judge by. Process groups have no steps that show the program's period, so their window is
     * longer. */
    WINDOW_US = 2000000,
    WINDOW_STEPS = 3,
    GROUP_WINDOW_US = 8000000,
    /* Sums that follow each other this closely are one interval. */
    SUM_GAP_US = 50,
};

static bool has_steps(const struct broker *broker)
{
    return broker->plan->base.plan != 0;
}

static void record_interval(struct timeline *timeline, struct interval interval)
{
    if (timeline->intervals == NULL || timeline->intervals_count < MAX_INTERVALS) {
        *APPEND(timeline, intervals) = interval;
    } else {
        timeline->oldest_step = timeline->intervals[timeline->next].step + 1;
        timeline->intervals[timeline->next] = interval;
    }
    timeline->next = (timeline->next + 1) % MAX_INTERVALS;
}

/* Records the reducer's work since the last call. Returns the event's time plus that work's. */
static uint64_t record_sums(struct broker *broker)
{
    struct timeline *timeline = &broker->timeline;
    uint64_t took_us = broker->config.reducer->busy_us - timeline->summed_us;
    if (took_us == 0)
        return broker->now_us;
    struct interval sum = {timeline->head, broker->now_us, broker->now_us + took_us, 0,
                           ACTIVITY_SUM};
    struct interval *last =
        timeline->intervals == NULL
            ? NULL
            : &timeline->intervals[(timeline->next + MAX_INTERVALS - 1) % MAX_INTERVALS];
    timeline->summed_us += took_us;
    if (last != NULL && last->track == 0 && last->step == sum.step &&
        last->end_us + SUM_GAP_US >= sum.begin_us)
        last->end_us = sum.end_us;
    else
        record_interval(timeline, sum);
    return sum.end_us;
}

static struct interval current_async_activity(const struct broker *broker,
                                              const struct worker *worker)
{
    const struct ps_client *ps_client = &worker->session.ps_client;
    if (worker_is_busy(broker, worker))
        return (struct interval){ps_client->batch, .activity = ACTIVITY_COMPUTE};
    bool moving = ps_client->phase == PS_CLIENT_PUSHING || ps_client->granted;
    return (struct interval){ps_client->batch,
                             .activity = moving ? ACTIVITY_NETWORK : ACTIVITY_WAIT};
}

/* Only the interval's step and activity are set. */
static struct interval current_activity(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    if (!session_is_active(session) && worker->group_session.connected)
        return (struct interval){broker->head, .activity = worker->group_session.tasks > 0
                                                               ? ACTIVITY_WAIT
                                                               : ACTIVITY_COMPUTE};
    if (!session_is_active(session) || session->away)
        return (struct interval){0};
    if (session_uses_servers(session))
        return current_async_activity(broker, worker);
    bool holder = versions_equal(session->sync.assigned.state, session->replica.given) &&
                  range_length(session->sync.assigned.slots) > 0;
    struct interval interval = {session->replica.given.plan == 0 ? broker->head
                                                                 : session->replica.given.step};
    if (session->replica.local.plan != 0) {
        holder = true;
        interval.step = session->replica.local.done;
    }
    const struct nccl_rank *rank = &session->sync.nccl_rank;
    if (!rank->computing && (rank->reducing || rank->host_chunks > 0))
        interval.activity = ACTIVITY_SUM;
    else if (worker_is_busy(broker, worker))
        interval.activity = holder ? ACTIVITY_COMPUTE : ACTIVITY_FOLLOW;
    else if (holder && session->map_request.ask == NULL && step_comm_with_peers(broker) != NULL)
        interval.activity = ACTIVITY_ALLREDUCE;
    else
        interval.activity = ACTIVITY_WAIT;
    return interval;
}

static struct time_spent time_spent_until(const struct usage *usage, uint64_t now_us)
{
    struct time_spent time_spent = usage->time_spent;
    enum activity activity = usage->current.activity;
    uint64_t length_us = now_us - min_u64(now_us, usage->current.begin_us);
    if (activity == ACTIVITY_COMPUTE || activity == ACTIVITY_FOLLOW)
        time_spent.computing_us += length_us;
    else if (activity != ACTIVITY_NONE)
        time_spent.waiting_us += length_us;
    return time_spent;
}

static void follow_worker(struct broker *broker, struct worker *worker, uint64_t now_us)
{
    struct usage *usage = &worker->usage;
    struct interval *current = &usage->current;
    struct interval next = current_activity(broker, worker);
    if (next.activity == current->activity && next.step == current->step)
        return;
    current->end_us = max_u64(now_us, current->begin_us);
    usage->time_spent = time_spent_until(usage, now_us);
    if (current->activity != ACTIVITY_NONE && current->end_us > current->begin_us)
        record_interval(&broker->timeline, *current);
    *current = (struct interval){next.step, current->end_us, 0, worker->index + 1, next.activity};
    usage->heard_at_ms = broker->now_ms;
}

static void set_mark(struct broker *broker)
{
    struct timeline *timeline = &broker->timeline;
    timeline->marks[OLDER] = timeline->marks[NEWER];
    timeline->marks[NEWER] =
        (struct window_mark){broker->now_us, broker->head, timeline->summed_us, timeline->moves};
    EACH (worker, broker, workers) {
        worker->usage.marks[OLDER] = worker->usage.marks[NEWER];
        worker->usage.marks[NEWER] = time_spent_until(&worker->usage, broker->now_us);
    }
    links_set_mark(&broker->links);
}

static void reset_marks(struct broker *broker)
{
    for (int i = 0; i < RECENT_MARKS; i++)
        set_mark(broker);
}

static bool has_passed(const struct broker *broker, const struct window_mark *mark,
                       uint64_t divisor)
{
    uint64_t age_us = broker->now_us - mark->at_us;
    return has_steps(broker)
               ? age_us >= WINDOW_US / divisor && broker->head >= mark->head + WINDOW_STEPS
               : age_us >= GROUP_WINDOW_US / divisor;
}

static void follow_head(struct broker *broker)
{
    struct timeline *timeline = &broker->timeline;
    bool moved = broker->head > timeline->head;
    timeline->head = broker->head;
    timeline->moves += moved;
    if (moved)
        timeline->moved_ms = broker->now_ms;
    if (moved && !timeline->settled) {
        timeline->settled = true;
        reset_marks(broker);
        /* The coordinator is timing the recovery. */
        heartbeat_soon(broker);
    } else if ((moved || !has_steps(broker)) && has_passed(broker, &timeline->marks[NEWER], 1)) {
        set_mark(broker);
    }
}

void timeline_observe(struct broker *broker)
{
    uint64_t now_us = record_sums(broker);
    EACH (worker, broker, workers)
        follow_worker(broker, worker, now_us);
    follow_head(broker);
}

void timeline_on_worker_event(const struct broker *broker, struct worker *worker)
{
    worker->usage.heard_at_ms = broker->now_ms;
}

void timeline_clear(struct broker *broker)
{
    free(broker->timeline.intervals);
}

void timeline_on_plan(struct broker *broker)
{
    broker->timeline.settled = !has_steps(broker);
    if (broker->timeline.head != broker->head || broker->head == 0)
        broker->timeline.moved_ms = broker->now_ms;
    broker->timeline.head = broker->head;
    reset_marks(broker);
}

static bool is_measured(const struct broker *broker)
{
    return broker->timeline.settled && has_passed(broker, &broker->timeline.marks[OLDER], 2);
}

struct workload timeline_workload(const struct broker *broker, const struct worker *worker)
{
    const struct usage *usage = &worker->usage;
    const struct time_spent *mark = &usage->marks[OLDER];
    struct workload load = {time_spent_until(usage, broker->now_us)};
    enum activity activity = usage->current.activity;
    if (is_measured(broker))
        load.recent = (struct time_spent){
            load.total.computing_us - min_u64(mark->computing_us, load.total.computing_us),
            load.total.waiting_us - min_u64(mark->waiting_us, load.total.waiting_us)};
    if (activity == ACTIVITY_NONE || activity == ACTIVITY_COMPUTE || activity == ACTIVITY_FOLLOW)
        load.silent_ms =
            broker->now_ms - max_u64(usage->heard_at_ms, worker->process.started_at_ms);
    return load;
}

struct traffic timeline_traffic(const struct broker *broker)
{
    const struct timeline *timeline = &broker->timeline;
    const struct window_mark *mark = &timeline->marks[OLDER];
    struct traffic traffic = {.fastest_us = NEVER};
    if (!is_measured(broker))
        return (struct traffic){0};
    double window_us = (double)(broker->now_us - mark->at_us);
    traffic.summing = (double)(timeline->summed_us - mark->summed_us) / window_us;
    if (has_steps(broker))
        traffic.step_us = (broker->now_us - mark->at_us) / (broker->head - mark->head);
    traffic.steps_per_sum =
        (double)(broker->head - mark->head) / (double)max_u64(1, timeline->moves - mark->moves);
    EACH (link, &broker->links, items) {
        uint64_t delay_us = link_delay_us(link);
        if (delay_us == NEVER)
            continue;
        traffic.links++;
        traffic.fastest_us = min_u64(traffic.fastest_us, delay_us);
        if (delay_us < traffic.slowest_us)
            continue;
        traffic.slowest_us = delay_us;
        traffic.slowest_peer = link->peer;
        traffic.round_trip_us = link_round_trip_us(&link->round_trip);
        traffic.bytes_per_second = link_recent_bytes(link) * 1e6 / window_us;
    }
    return traffic;
}

static void add_if_wanted(struct trace *trace, struct interval interval)
{
    if (!trace->has_steps ||
        (interval.step >= trace->first_step && interval.step <= trace->last_step))
        *APPEND(trace, intervals) = interval;
}

void timeline_trace(const struct broker *broker, struct trace *trace)
{
    const struct timeline *timeline = &broker->timeline;
    trace->node = broker->config.name;
    trace->oldest_step = timeline->oldest_step;
    trace->run_id = broker->plan->run_id;
    trace->has_steps = broker->head > 0 || has_steps(broker);
    if (trace->first_step > trace->last_step)
        return;
    for (uint32_t i = 0; i < timeline->intervals_count; i++)
        add_if_wanted(trace, timeline->intervals[(timeline->next + i) % timeline->intervals_count]);
    EACH (worker, broker, workers) {
        struct interval open = worker->usage.current;
        open.end_us = max_u64(open.begin_us, broker->now_us);
        if (open.activity != ACTIVITY_NONE)
            add_if_wanted(trace, open);
    }
}

#include "broker/activity.h"

#include "broker/core.h"
#include "common/must.h"

enum {
    MAX_STINTS = 32768,
    /* The marks move on after so much time and so many steps. Half of the time is enough to judge
       by. Groups have no steps by which to tell a round of the program, and get longer. */
    WINDOW_US = 2000000,
    WINDOW_STEPS = 3,
    GROUP_WINDOW_US = 8000000,
    /* Additions that follow each other this closely are one stint. */
    SUM_GAP_US = 50,
};

static bool has_steps(const struct broker *broker)
{
    return broker->plan->base.plan != 0;
}

static void keep(struct timeline *timeline, struct stint stint)
{
    if (timeline->stints == NULL || timeline->stints_count < MAX_STINTS) {
        *APPEND(timeline, stints) = stint;
    } else {
        timeline->oldest_step = timeline->stints[timeline->next].step + 1;
        timeline->stints[timeline->next] = stint;
    }
    timeline->next = (timeline->next + 1) % MAX_STINTS;
}

/* Returns the time, which has moved on by that of the sums. */
static uint64_t keep_sums(struct broker *broker)
{
    struct timeline *timeline = &broker->timeline;
    uint64_t took_us = broker->config.summer->busy_us - timeline->summed_us;
    if (took_us == 0)
        return broker->now_us;
    struct stint sum = {timeline->head, broker->now_us, broker->now_us + took_us, 0, ACTIVITY_SUM};
    struct stint *last = timeline->stints == NULL
                             ? NULL
                             : &timeline->stints[(timeline->next + MAX_STINTS - 1) % MAX_STINTS];
    timeline->summed_us += took_us;
    if (last != NULL && last->lane == 0 && last->step == sum.step &&
        last->end_us + SUM_GAP_US >= sum.begin_us)
        last->end_us = sum.end_us;
    else
        keep(timeline, sum);
    return sum.end_us;
}

static struct stint doing_async(const struct broker *broker, const struct worker *worker)
{
    const struct agent *agent = &worker->trainee.agent;
    if (attendance_owes(broker, worker))
        return (struct stint){agent->batch, .activity = ACTIVITY_COMPUTE};
    bool moving = agent->phase == AGENT_PUSHING || agent->granted;
    return (struct stint){agent->batch, .activity = moving ? ACTIVITY_NETWORK : ACTIVITY_WAIT};
}

/* Only its step and activity. */
static struct stint doing(const struct broker *broker, const struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    if (!trainee_is_active(trainee) && worker->ranked.linked)
        return (struct stint){
            broker->head, .activity = worker->ranked.tasks > 0 ? ACTIVITY_WAIT : ACTIVITY_COMPUTE};
    if (!trainee_is_active(trainee) || trainee->away)
        return (struct stint){0};
    if (trainee->served)
        return doing_async(broker, worker);
    bool holder = names_equal(trainee->assigned.state, trainee->given) &&
                  cover_length(trainee->assigned.slots) > 0;
    struct stint stint = {trainee->given.plan == 0 ? broker->head : trainee->given.step};
    if (trainee->crewman.reducing || trainee->crewman.portions > 0)
        stint.activity = ACTIVITY_SUM;
    else if (attendance_owes(broker, worker))
        stint.activity = holder ? ACTIVITY_COMPUTE : ACTIVITY_FOLLOW;
    else if (holder && trainee->question.ask == NULL && broker->steps != NULL)
        stint.activity = ACTIVITY_EXCHANGE;
    else
        stint.activity = ACTIVITY_WAIT;
    return stint;
}

static struct spent spent_until(const struct occupation *occupation, uint64_t now_us)
{
    struct spent spent = occupation->spent;
    enum activity activity = occupation->current.activity;
    uint64_t length_us = now_us - min_u64(now_us, occupation->current.begin_us);
    if (activity == ACTIVITY_COMPUTE || activity == ACTIVITY_FOLLOW)
        spent.computing_us += length_us;
    else if (activity != ACTIVITY_NONE)
        spent.waiting_us += length_us;
    return spent;
}

static void follow_worker(struct broker *broker, struct worker *worker, uint64_t now_us)
{
    struct occupation *occupation = &worker->occupation;
    struct stint *current = &occupation->current;
    struct stint next = doing(broker, worker);
    if (next.activity == current->activity && next.step == current->step)
        return;
    current->end_us = max_u64(now_us, current->begin_us);
    occupation->spent = spent_until(occupation, now_us);
    if (current->activity != ACTIVITY_NONE && current->end_us > current->begin_us)
        keep(&broker->timeline, *current);
    *current = (struct stint){next.step, current->end_us, 0, worker->index + 1, next.activity};
    occupation->heard_at_ms = broker->now_ms;
}

static void set_mark(struct broker *broker)
{
    struct timeline *timeline = &broker->timeline;
    timeline->marks[OLDER] = timeline->marks[NEWER];
    timeline->marks[NEWER] = (struct mark){broker->now_us, broker->head, timeline->summed_us};
    EACH (worker, broker, workers) {
        worker->occupation.marks[OLDER] = worker->occupation.marks[NEWER];
        worker->occupation.marks[NEWER] = spent_until(&worker->occupation, broker->now_us);
    }
    links_set_mark(&broker->links);
}

static void start_afresh(struct broker *broker)
{
    for (int i = 0; i < RECENT_MARKS; i++)
        set_mark(broker);
}

static bool has_passed(const struct broker *broker, const struct mark *mark, uint64_t divisor)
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
    if (moved)
        timeline->moved_ms = broker->now_ms;
    if (moved && !timeline->settled) {
        timeline->settled = true;
        start_afresh(broker);
        /* The coordinator is timing the recovery. */
        report_soon(broker);
    } else if ((moved || !has_steps(broker)) && has_passed(broker, &timeline->marks[NEWER], 1)) {
        set_mark(broker);
    }
}

void activity_observe(struct broker *broker)
{
    uint64_t now_us = keep_sums(broker);
    EACH (worker, broker, workers)
        follow_worker(broker, worker, now_us);
    follow_head(broker);
}

void activity_on_plan(struct broker *broker)
{
    broker->timeline.settled = !has_steps(broker);
    if (broker->timeline.head != broker->head || broker->head == 0)
        broker->timeline.moved_ms = broker->now_ms;
    broker->timeline.head = broker->head;
    start_afresh(broker);
}

static bool is_measured(const struct broker *broker)
{
    return broker->timeline.settled && has_passed(broker, &broker->timeline.marks[OLDER], 2);
}

struct workload activity_workload(const struct broker *broker, const struct worker *worker)
{
    const struct occupation *occupation = &worker->occupation;
    const struct spent *mark = &occupation->marks[OLDER];
    struct workload load = {spent_until(occupation, broker->now_us)};
    enum activity activity = occupation->current.activity;
    if (is_measured(broker))
        load.recent = (struct spent){
            load.total.computing_us - min_u64(mark->computing_us, load.total.computing_us),
            load.total.waiting_us - min_u64(mark->waiting_us, load.total.waiting_us)};
    if (activity == ACTIVITY_NONE || activity == ACTIVITY_COMPUTE || activity == ACTIVITY_FOLLOW)
        load.silent_ms =
            broker->now_ms - max_u64(occupation->heard_at_ms, worker->process.started_at_ms);
    return load;
}

struct traffic activity_traffic(const struct broker *broker)
{
    const struct timeline *timeline = &broker->timeline;
    const struct mark *mark = &timeline->marks[OLDER];
    struct traffic traffic = {.fastest_us = NEVER};
    if (!is_measured(broker))
        return (struct traffic){0};
    double window_us = (double)(broker->now_us - mark->at_us);
    traffic.summing = (double)(timeline->summed_us - mark->summed_us) / window_us;
    if (has_steps(broker))
        traffic.step_us = (broker->now_us - mark->at_us) / (broker->head - mark->head);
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
        traffic.bytes_per_second = link_recent_bytes(link) * 1e6 / window_us;
    }
    return traffic;
}

static void add_if_wanted(struct trace *trace, struct stint stint)
{
    if (!trace->has_steps || (stint.step >= trace->first_step && stint.step <= trace->last_step))
        *APPEND(trace, stints) = stint;
}

void broker_trace(const struct broker *broker, struct trace *trace)
{
    const struct timeline *timeline = &broker->timeline;
    trace->node = broker->config.name;
    trace->oldest_step = timeline->oldest_step;
    trace->series = broker->plan->series;
    trace->has_steps = broker->head > 0 || has_steps(broker);
    if (trace->first_step > trace->last_step)
        return;
    for (uint32_t i = 0; i < timeline->stints_count; i++)
        add_if_wanted(trace, timeline->stints[(timeline->next + i) % timeline->stints_count]);
    EACH (worker, broker, workers) {
        struct stint open = worker->occupation.current;
        open.end_us = max_u64(open.begin_us, broker->now_us);
        if (open.activity != ACTIVITY_NONE)
            add_if_wanted(trace, open);
    }
}

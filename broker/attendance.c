/* Whether each worker keeps up. Only the coordinator sees who is waiting for whom, so it decides
 * who is late, from the times that are kept here. */
#include "broker/core.h"

enum {
    /* A follower whose lag has not shrunk in this time gets slots anyway. The job waits for it
       once. */
    CHASE_MS = 5000,
    MOST_DOUBLINGS = 10,
    /* Once the job has ended, a worker that is still stuck in an old step has nothing to add. */
    AFTER_END_MS = 30000,
};

static uint32_t slots_of(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned == NULL ? 0 : cover_length(planned->slots);
}

static uint64_t quiet_ms(const struct broker *broker, const struct trainee *trainee)
{
    return trainee->timesheet.owing ? broker->now_ms - trainee->timesheet.quiet_since_ms : 0;
}

bool attendance_is_responsive(const struct broker *broker, const struct worker *worker)
{
    return !worker->trainee.away &&
           quiet_ms(broker, &worker->trainee) <= broker->guide->patience_ms;
}

bool attendance_owes(const struct broker *broker, const struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    if (trainee->away || trainee->question.ask != NULL)
        return false;
    if (trainee->served)
        return trainee->ended || trainee->snapshots > 0 || agent_owes(&trainee->agent);
    /* Nobody can tell who is holding NCCL up. The round's own deadline ends that. */
    if (trainee->crewman.reducing)
        return broker->crew.size == 1;
    return trainee->ended || trainee->crewman.portions > 0 || trainee->crewman.aborting ||
           trainee->snapshots > 0 || !names_equal(trainee->progress.state, trainee->given) ||
           (trainee_enters_step_after(trainee, trainee->given) &&
            trainee->delivered < cover_length(trainee->assigned.slots));
}

static bool is_awaited(const struct broker *broker, const struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    uint32_t slots = slots_of(broker, worker);
    if (slots == 0)
        return false;
    if (broker->head >= broker->plan->stop_at)
        return saves_await(broker, worker);
    return trainee->assigned.plan != broker->plan->number ||
           trainee->assigned.state.step != broker->head || trainee->delivered < slots ||
           trainee->crewman.reducing || trainee->crewman.portions > 0 ||
           (trainee->crewman.offered > 0 && trainee->snapshots > 0);
}

/* Delivering the same slots again under a new plan does not shorten the wait for the others. */
static void note_delivery(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    struct timesheet *sheet = &trainee->timesheet;
    bool last = broker->head >= broker->plan->stop_at;
    struct assign done = last ? (struct assign){.state = trainee->holds} : trainee->assigned;
    if (names_equal(done.state, sheet->done.state) && covers_equal(done.slots, sheet->done.slots))
        return;
    sheet->done = done;
    sheet->done_at_ms = broker->now_ms;
    uint64_t took_ms = max_u64(1, broker->now_ms - sheet->assigned_at_ms);
    if (!last)
        sheet->pace_ms = sheet->pace_ms == 0 ? took_ms : (3 * sheet->pace_ms + took_ms) / 4;
    /* The last heartbeat may have called it late. */
    if (last || took_ms > HEARTBEAT_MS / 2)
        report_soon(broker);
}

void attendance_on_delivery(struct broker *broker, struct worker *worker)
{
    if (slots_of(broker, worker) > 0 && !is_awaited(broker, worker))
        note_delivery(broker, worker);
}

void attendance_on_progress(struct worker *worker)
{
    struct timesheet *sheet = &worker->trainee.timesheet;
    if (worker->trainee.progress.slot_us > 0)
        sheet->slot_us[sheet->timed_steps++ % SLOT_TIMES] = worker->trainee.progress.slot_us;
}

/* The median, which a pause now and then does not move. */
static uint64_t usual_slot_us(const struct timesheet *sheet)
{
    uint64_t median = NEVER;
    for (int i = 0; i < SLOT_TIMES; i++) {
        int not_longer = 0;
        for (int k = 0; k < SLOT_TIMES; k++)
            not_longer += sheet->slot_us[k] <= sheet->slot_us[i];
        if (not_longer > SLOT_TIMES / 2)
            median = min_u64(median, sheet->slot_us[i]);
    }
    return sheet->timed_steps < SLOT_TIMES ? 0 : median;
}

static uint64_t lag_of(const struct broker *broker, const struct trainee *trainee)
{
    struct state_name applied = trainee->progress.state;
    if (trainee->holds.plan == 0 || !lineage_holds(&broker->plan->lineage, applied))
        return NEVER;
    return broker->head - min_u64(broker->head, applied.step);
}

static void begin_chase(const struct broker *broker, struct trainee *trainee)
{
    trainee->ready = false;
    trainee->chase = (struct chase){broker->now_ms, lag_of(broker, trainee)};
}

static bool chase_is_over(struct broker *broker, struct trainee *trainee)
{
    struct chase *chase = &trainee->chase;
    uint64_t lag = lag_of(broker, trainee);
    if (lag <= CLOSE_ENOUGH || (trainee->stranded && chase->copied) ||
        (trainee_awaits_state(trainee) && catch_up_is_outrun(broker)))
        return true;
    if (trainee_needs_state(trainee) || !broker_is_due(broker, chase->since_ms + CHASE_MS))
        return false;
    bool gains = lag < chase->lag;
    chase->since_ms = broker->now_ms;
    chase->lag = lag;
    return !gains;
}

static void judge_readiness(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    if (!attendance_is_responsive(broker, worker)) {
        begin_chase(broker, trainee);
    } else if (!trainee->ready && chase_is_over(broker, trainee)) {
        trainee->ready = true;
        report_soon(broker);
    }
}

static void sit_down(const struct broker *broker, struct bench *bench)
{
    if (broker->now_ms > bench->until_ms + LENIENCE * bench->wait_ms + CHASE_MS)
        bench->times = 0;
    bench->wait_ms = broker->guide->patience_ms << min_u64(bench->times++, MOST_DOUBLINGS);
    bench->until_ms = broker->now_ms + bench->wait_ms;
    bench->step = broker->head;
}

void attendance_on_plan(struct broker *broker, struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct trainee *trainee = &worker->trainee;
    if (planned != NULL && planned->benched)
        sit_down(broker, &worker->bench);
    if (trainee->ready && lag_of(broker, trainee) > CLOSE_ENOUGH)
        begin_chase(broker, trainee);
}

static uint64_t hang_time(const struct broker *broker, const struct worker *worker)
{
    uint64_t since_ms = worker->trainee.timesheet.quiet_since_ms;
    uint64_t timeout_ms = broker->guide->hang_timeout_ms;
    if (!worker->trainee.timesheet.owing || timeout_ms == 0)
        return NEVER;
    if (!job_has_ended(broker->plan->outcome))
        return since_ms + timeout_ms;
    return min_u64(since_ms + timeout_ms,
                   max_u64(since_ms, broker->job_ended_at_ms) +
                       max_u64(AFTER_END_MS, LENIENCE * broker->guide->patience_ms));
}

void attendance_advance(struct broker *broker, struct worker *worker)
{
    struct timesheet *sheet = &worker->trainee.timesheet;
    if (!sheet->owing)
        sheet->quiet_since_ms = broker->now_ms;
    sheet->owing = attendance_owes(broker, worker);
    if (trainee_is_active(&worker->trainee) && !worker->trainee.served && !broker_is_frozen(broker))
        judge_readiness(broker, worker);
    if (broker_is_due(broker, hang_time(broker, worker)))
        roster_kill_as_hung(broker, worker);
}

struct attendance attendance_of(const struct broker *broker, const struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    const struct timesheet *sheet = &trainee->timesheet;
    return (struct attendance){
        .away = trainee->away,
        /* Slots that came back within one step could keep that step from ever ending. */
        .resting = broker->head == worker->bench.step || broker->now_ms < worker->bench.until_ms,
        .retiring = trainee->retiring,
        .departing = trainee->departing,
        .dry = trainee->dry,
        .awaited = is_awaited(broker, worker),
        .excused = sheet->pace_ms == 0 || trainee->snapshots > 0 || trainee->loading ||
                   trainee->parting_until_ms != 0 || trainee->crewman.aborting,
        .reducing = trainee->crewman.reducing,
        .quiet_ms = quiet_ms(broker, trainee),
        .done_ms = broker->now_ms - sheet->done_at_ms,
        .pace_ms = sheet->pace_ms,
        .slot_us = usual_slot_us(sheet),
    };
}

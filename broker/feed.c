/* The stream of commands to each worker: states, results, slots and the end. */
#include "broker/core.h"

enum {
    /* After the job's end no plan mends a broken link, so a worker waits only this long for one. */
    LAST_LINK_MS = 10000,
};

void feed_end(struct broker *broker, struct worker *worker, enum ending ending, const char *reason)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_END, .end = {ending, planned != NULL && planned->leader,
                                                   reason, broker->plan->outcome == JOB_FINISHED}});
    worker->trainee.ended = true;
    worker->completed = ending == END_COMPLETE;
    worker->led = worker->completed && planned != NULL && planned->leader;
    report_soon(broker);
}

static void now_holds(struct trainee *trainee, struct state_name name)
{
    trainee->holds = trainee->given = name;
    trainee->has_had_state = true;
    trainee->stranded = false;
}

static void found(struct broker *broker, struct worker *worker)
{
    /* Only a new process has initial weights. */
    if (worker->trainee.has_had_state) {
        worker->process.starts_over = true;
        roster_restart(broker, worker);
        return;
    }
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_LOAD, .load = {.name = broker->plan->base}});
    now_holds(&worker->trainee, broker->plan->base);
}

static void give_state(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    struct state_copy *copy = &broker->copy;
    bool leads_on = copy->name.step >= trainee->needs_from ||
                    log_find(&broker->log, copy->name.step + 1) != NULL;
    /* An older copy would only take a stranded worker to the same gap again. */
    if (copy->shares_count == 0 || !leads_on ||
        (trainee->stranded && copy->name.step <= trainee->holds.step))
        return;
    for (uint32_t i = 0; i < copy->shares_count; i++)
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_LOAD, .load = {copy->name, i, copy->shares_count},
                                      .data = copy->shares[i]});
    copy->used_at_ms = broker->now_ms;
    now_holds(trainee, copy->name);
    trainee->loading = true;
    trainee->check_ordered = (struct check_order){0};
    trainee->chase = (struct chase){broker->now_ms, broker->head - copy->name.step, true};
}

void feed_result(struct broker *broker, struct worker *worker, const struct log_entry *entry)
{
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_RESULT, .result = entry->result, .data = entry->data,
                                  .rows = entry->rows});
    now_holds(&worker->trainee, entry->result.name);
}

/* A worker applies only a result that stands and whose parent is its own state. */
static void give_results(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    for (;;) {
        saves_offer(broker, worker);
        checks_offer(broker, worker);
        const struct log_entry *next = log_find(&broker->log, trainee->holds.step + 1);
        bool on_course = lineage_holds(&broker->plan->lineage, trainee->progress.state);
        if (next == NULL || !names_equal(next->result.parent, trainee->holds) || !on_course ||
            trainee->holds.step >= trainee->progress.state.step + RESULT_WINDOW)
            return;
        feed_result(broker, worker, next);
    }
}

static void assign(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct trainee *trainee = &worker->trainee;
    if (planned == NULL || trainee->holds.step < broker->head || broker->head >= plan->stop_at ||
        parting_holds_back(broker, worker))
        return;
    bool in_step = names_equal(trainee->assigned.state, trainee->holds);
    bool had_none = cover_length(trainee->assigned.slots) == 0;
    /* A follower is told only if it is in a step, with slots from an older plan. */
    if (cover_length(planned->slots) == 0 ? !in_step || had_none
                                          : in_step && trainee->assigned.plan == plan->number)
        return;
    if (!in_step || !covers_equal(trainee->assigned.slots, planned->slots))
        trainee->timesheet.assigned_at_ms = broker->now_ms;
    trainee->assigned = (struct assign){
        trainee->holds, plan->number,    planned->slots,
        plan->exact,    planned->leader, planned->share < plan->shares ? plan->shares : 0,
        plan->stopping};
    if (cover_length(planned->slots) > 0)
        trainee->assigned.crew = crew_steps_choose(broker, trainee->holds.step);
    trainee->assigned.donates = broker->now_ms < trainee->warm_by_ms;
    if (broker->steps != NULL && trainee->hello->hello.gpu == 0)
        trainee->assigned.draft_size = group_draft_size(broker->steps);
    trainee->delivered = trainee->crewman.offered = 0;
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_ASSIGN, .assign = trainee->assigned});
}

static bool final_state_is_out_of_reach(const struct broker *broker)
{
    uint64_t since_ms = broker->catch_up.unanswered_since_ms;
    EACH (share, &broker->plan->source, shares)
        if (share->holder == 0)
            return true;
    return broker->plan->source.shares_count == 0 ||
           (since_ms != 0 && broker->now_ms - since_ms > LAST_LINK_MS);
}

static void feed_admitted(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct trainee *trainee = &worker->trainee;
    bool job_ended = job_has_ended(plan->outcome);
    /* A step that has begun is discarded, after which the program has to load its state. */
    if (job_ended && plan->base.plan != 0 && trainee_enters_step_after(trainee, plan->base)) {
        trainee->holds = (struct state_name){0};
        trainee->assigned = (struct assign){0};
    }
    if (trainee_needs_state(trainee) && job_ended && final_state_is_out_of_reach(broker)) {
        feed_end(broker, worker, END_WITHOUT_STATE, "the job ended while this worker was behind");
        return;
    }
    if (trainee_needs_state(trainee) && planned != NULL && planned->founder)
        found(broker, worker);
    else if (trainee_awaits_state(trainee))
        give_state(broker, worker);
    else
        trainee->needs_from = broker->head;
    if (trainee->holds.plan == 0)
        return;
    give_results(broker, worker);
    if (!job_ended)
        assign(broker, worker);
    else if (names_equal(trainee->holds, plan->base))
        feed_end(broker, worker, END_COMPLETE, NULL);
}

/* The founder loads the base as any worker would in sync mode, and then gives it to the servers. */
static void feed_served(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct trainee *trainee = &worker->trainee;
    trainee->served = planned == NULL || !planned->founder || trainee->founded == plan->number;
    if (!trainee->served && plan->source.shares_count == 0) {
        found(broker, worker);
        /* Its weights are still the initial ones. */
        trainee->has_had_state = false;
    } else if (trainee_awaits_state(trainee)) {
        give_state(broker, worker);
    }
    if (trainee->holds.plan != 0) {
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_FOUND, .found.id.save.attempt = plan->number});
        trainee->holds = (struct state_name){0};
        trainee->served = true;
        trainee->founded = trainee->agent.founding = plan->number;
        trainee->agent.replica = (struct replica){0};
    }
    if (!trainee->ended)
        agent_advance(broker, worker);
}

static void feed_departing(struct broker *broker, struct worker *worker)
{
    if (worker->trainee.holds.plan == 0)
        return;
    saves_offer(broker, worker);
    checks_offer(broker, worker);
}

/* Without a plan's leave, only where nothing can be lost, or nothing can be saved any more. */
static bool may_retire(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    bool may_have_to_save = worker->trainee.holds.plan != 0 ||
                            (worker->trainee.admitted && plan_has_servers(broker->plan));
    return (planned != NULL && planned->released) || !may_have_to_save ||
           worker->process.told_to_end ||
           (worker->trainee.departing && job_has_ended(broker->plan->outcome));
}

void feed(struct broker *broker, struct worker *worker)
{
    if (broker->plan->outcome == JOB_FAILED) {
        feed_end(broker, worker, END_FAILED, "the job has failed; `paceline status` says why");
    } else if (worker->trainee.retiring && may_retire(broker, worker)) {
        feed_end(broker, worker, END_WITHOUT_STATE,
                 worker->process.only_saves
                     ? "this worker was started only to save the servers' state"
                     : "this worker was preempted");
        worker->process.released = !worker->trainee.departing;
    } else if (!worker->trainee.admitted || broker_is_frozen(broker)) {
        return;
    } else if (worker->trainee.hello->hello.spec.async && !job_has_ended(broker->plan->outcome)) {
        feed_served(broker, worker);
    } else {
        worker->trainee.served = false;
        (worker->trainee.departing ? feed_departing : feed_admitted)(broker, worker);
    }
}

/* The step loop as the broker sees it: contributions in, and a stream of commands to each worker.
 * Exchange n of a plan's group is step n. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/must.h"

enum {
    /* Results that a worker may have on loan without having applied them. */
    RESULT_WINDOW = 4,
    /* A closed link is usually followed at once by the news of an exit, which explains it. */
    EXIT_NEWS_MS = 20,
    /* A follower that has not caught up in this time gets slots anyway. The job waits for it once.
     */
    CHASE_MS = 5000,
};

bool steps_needs_state(const struct worker *worker)
{
    const struct trainee *trainee = &worker->trainee;
    return trainee->admitted && !trainee->ended && (trainee->holds.plan == 0 || trainee->stranded);
}

static void end(struct broker *broker, struct worker *worker, enum ending ending,
                const char *reason)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    broker_tell(
        broker, worker, LINK_JOB,
        &(struct message){MSG_END, .end = {ending, planned != NULL && planned->leader, reason}});
    worker->trainee.ended = true;
    worker->completed = ending == END_COMPLETE;
    report_soon(broker);
}

static void refuse(struct broker *broker, struct worker *worker, const char *reason)
{
    end(broker, worker, END_REFUSED, reason);
    worker->process.refused = true;
    must_replace(&worker->process.error, "%s was refused: %s", worker->name, reason);
    report_note(broker, EVENT_WORKER_REFUSED, worker, "%s", worker->process.error);
}

void steps_on_refusal(struct broker *broker, const struct refusal *refusal)
{
    EACH (worker, broker, workers)
        if (worker->trainee.hello != NULL && !worker->trainee.admitted && !worker->trainee.ended &&
            worker->trainee.digest == refusal->spec_digest)
            refuse(broker, worker, refusal->reason);
}

static void on_hello(struct broker *broker, struct worker *worker, struct message *message)
{
    struct error error;
    worker->start++;
    worker->trainee.hello = message_ref(message);
    worker->trainee.digest = codec_digest(&spec_schema, &message->hello.spec);
    if (!spec_check(&message->hello.spec, &error))
        refuse(broker, worker, error.text);
    report_soon(broker);
}

void steps_detach(struct broker *broker, struct worker *worker)
{
    if (worker->trainee.copying)
        broker->copy_ordered_at_ms = 0;
    message_unref(worker->trainee.hello);
    worker->trainee = (struct trainee){0};
    broker->report_at_ms = min_u64(broker->report_at_ms, broker->now_ms + EXIT_NEWS_MS);
}

static void on_contribution(struct broker *broker, struct worker *worker,
                            const struct message *message)
{
    const struct contribute *contribute = &message->contribute;
    struct trainee *trainee = &worker->trainee;
    if (broker->steps == NULL || contribute->plan != broker->plan->number)
        return;
    struct input input = {contribute->slots, message->data, message->rows};
    if (contribute->plan == trainee->assigned.plan &&
        names_equal(contribute->state, trainee->assigned.state) &&
        cover_contains(trainee->assigned.slots, contribute->slots) &&
        group_contribute(broker->steps, contribute->state.step, &broker->plan->table, &input))
        trainee->delivered += cover_length(contribute->slots);
    else
        refuse(broker, worker,
               "it delivered slots that are not its own; use one version of Paceline for the whole "
               "job");
}

static void on_progress(struct broker *broker, struct worker *worker, struct progress progress)
{
    worker->process.has_stepped |= worker->trainee.progress.state.plan != 0;
    worker->process.step = progress.state.step;
    worker->trainee.progress = progress;
    if (progress.state.step > broker->progress.state.step &&
        lineage_holds(&broker->plan->lineage, progress.state))
        broker->progress = progress;
}

static void on_snapshot(struct broker *broker, struct worker *worker, const struct message *message)
{
    if (message->snapshot.save.attempt != 0) {
        saves_on_snapshot(broker, message);
        return;
    }
    worker->trainee.copying = false;
    broker->copy_ordered_at_ms = 0;
    donor_keep(broker, message->snapshot.save.state, message->data);
}

void steps_on_message(struct broker *broker, struct worker *worker, struct message *message)
{
    if (message->type == MSG_HELLO && worker->trainee.hello == NULL)
        on_hello(broker, worker, message);
    if (message->type == MSG_STOP) {
        broker->wants_stop = true;
        report_soon(broker);
    }
    if (!worker->trainee.admitted)
        return;
    if (message->type == MSG_PROGRESS)
        on_progress(broker, worker, message->progress);
    if (message->type == MSG_CONTRIBUTE && !worker->trainee.ended)
        on_contribution(broker, worker, message);
    if (message->type == MSG_END)
        refuse(broker, worker, message->end.reason);
    if (message->type == MSG_SNAPSHOT)
        on_snapshot(broker, worker, message);
}

static void open_group(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct {
        struct group_member *items;
        uint32_t items_count;
    } members = {0};
    bool has_slots = false;
    EACH (node, plan, nodes) {
        *APPEND(&members, items) = (struct group_member){node->incarnation, plan_node_slots(node),
                                                         node->owner, node->workers_count > 0};
        has_slots |= cover_length(plan_node_slots(node)) > 0;
    }
    if (has_slots)
        broker->steps = group_new(&(struct group_config){.id = STEP_GROUP(plan->number),
                                                         .members = members.items,
                                                         .members_count = members.items_count,
                                                         .slots = plan->slots,
                                                         .exact = plan->exact,
                                                         .first_sequence = plan->base.step,
                                                         .table = &plan->table,
                                                         .seams = broker_seams(broker)});
    free(members.items);
}

void steps_on_plan(struct broker *broker)
{
    const struct lineage *lineage = &broker->plan->lineage;
    log_purge(&broker->log, lineage);
    if (!lineage_holds(lineage, broker->copy.name))
        state_copy_clear(&broker->copy);
    if (!lineage_holds(lineage, broker->progress.state))
        broker->progress.state = (struct state_name){0};
    broker->head = broker->plan->base.step;
    EACH (worker, broker, workers) {
        struct trainee *trainee = &worker->trainee;
        if (!lineage_holds(lineage, trainee->holds))
            trainee->holds = (struct state_name){0};
        trainee->needs_from = broker->head;
        trainee->stranded = false;
        if (trainee->ready &&
            (trainee->holds.plan == 0 || trainee->holds.step + CLOSE_ENOUGH < broker->head)) {
            trainee->ready = false;
            trainee->chasing_since_ms = broker->now_ms;
        }
    }
    open_group(broker);
}

/* The oldest state that a worker here may still have to go on from. */
static uint64_t oldest_wanted(const struct broker *broker)
{
    uint64_t oldest = NEVER;
    EACH (worker, broker, workers) {
        const struct trainee *trainee = &worker->trainee;
        if (trainee->admitted && !trainee->ended)
            oldest = min_u64(oldest,
                             steps_needs_state(worker) ? trainee->needs_from : trainee->holds.step);
    }
    return oldest;
}

static void take_results(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    if (group_advance(broker->steps))
        broker->wake_at_ms = broker->now_ms;
    if (group_failure(broker->steps) != NULL)
        broker_fail(broker, group_failure(broker->steps));
    for (struct outcome outcome; group_take(broker->steps, &outcome);) {
        struct result result = {{outcome.sequence + 1, plan->number},
                                lineage_at(&plan->lineage, outcome.sequence)};
        log_add(&broker->log, result, outcome.data, outcome.rows);
        log_trim(&broker->log, oldest_wanted(broker));
        broker->head = max_u64(broker->head, result.name.step);
        span_drop(&outcome.data);
        span_drop(&outcome.rows);
    }
}

static void now_holds(struct broker *broker, struct trainee *trainee, struct state_name name)
{
    trainee->holds = name;
    trainee->has_had_state = true;
    trainee->stranded = false;
    trainee->chasing_since_ms = broker->now_ms;
}

static void give_state(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct state_copy *copy = &broker->copy;
    if (planned != NULL && planned->founder) {
        /* Only a new process has initial weights. */
        if (trainee->has_had_state) {
            roster_restart(broker, worker);
            return;
        }
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_LOAD, .load = {.name = broker->plan->base}});
        now_holds(broker, trainee, broker->plan->base);
        return;
    }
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
    now_holds(broker, trainee, copy->name);
}

/* A worker applies only a result that stands and whose parent is its own state. */
static void give_results(struct broker *broker, struct worker *worker)
{
    struct trainee *trainee = &worker->trainee;
    for (;;) {
        saves_offer(broker, worker);
        const struct log_entry *next = log_find(&broker->log, trainee->holds.step + 1);
        bool settled = lineage_holds(&broker->plan->lineage, trainee->progress.state);
        if (next == NULL || !names_equal(next->result.parent, trainee->holds) || !settled ||
            trainee->holds.step >= trainee->progress.state.step + RESULT_WINDOW)
            return;
        broker_tell(broker, worker, LINK_JOB,
                    &(struct message){MSG_RESULT, .result = next->result, .data = next->data,
                                      .rows = next->rows});
        trainee->holds = next->result.name;
        trainee->stranded = false;
    }
}

static void assign(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct trainee *trainee = &worker->trainee;
    if (planned == NULL || trainee->holds.step < broker->head || broker->head >= plan->stop_at)
        return;
    bool in_step = names_equal(trainee->assigned.state, trainee->holds);
    /* A follower is told only if it is in a step, with slots from an older plan. */
    if (in_step ? trainee->assigned.plan == plan->number : cover_length(planned->slots) == 0)
        return;
    trainee->assigned =
        (struct assign){trainee->holds, plan->number, planned->slots, plan->exact, planned->leader};
    trainee->delivered = 0;
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_ASSIGN, .assign = trainee->assigned});
}

static void judge_readiness(struct broker *broker, struct trainee *trainee)
{
    bool close = lineage_holds(&broker->plan->lineage, trainee->progress.state) &&
                 trainee->progress.state.step + CLOSE_ENOUGH >= broker->head;
    if (!trainee->ready && (close || trainee->stranded ||
                            broker_is_due(broker, trainee->chasing_since_ms + CHASE_MS))) {
        trainee->ready = true;
        report_soon(broker);
    }
}

static bool final_state_is_out_of_reach(const struct plan *plan)
{
    EACH (holder, &plan->source, holders)
        if (*holder == 0)
            return true;
    return plan->source.holders_count == 0;
}

static void feed(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct trainee *trainee = &worker->trainee;
    bool job_ended = job_has_ended(plan->outcome);
    if (steps_needs_state(worker) && job_ended && final_state_is_out_of_reach(plan)) {
        end(broker, worker, END_WITHOUT_STATE, "the job was stopped");
        return;
    }
    if (steps_needs_state(worker))
        give_state(broker, worker);
    if (trainee->holds.plan == 0)
        return;
    give_results(broker, worker);
    judge_readiness(broker, trainee);
    if (!job_ended)
        assign(broker, worker);
    else if (names_equal(trainee->holds, plan->base))
        end(broker, worker, END_COMPLETE, NULL);
}

void steps_advance(struct broker *broker)
{
    if (broker->steps != NULL)
        take_results(broker);
    EACH (worker, broker, workers) {
        struct trainee *trainee = &worker->trainee;
        if (trainee->hello == NULL || trainee->ended)
            continue;
        if (!trainee->admitted && trainee->digest == broker->guide->spec_digest) {
            trainee->admitted = true;
            trainee->needs_from = broker->head;
            report_soon(broker);
        }
        if (broker->plan->outcome == JOB_FAILED)
            end(broker, worker, END_FAILED, "the job has failed; `paceline status` says why");
        else if (trainee->admitted && !broker_is_frozen(broker))
            feed(broker, worker);
    }
}

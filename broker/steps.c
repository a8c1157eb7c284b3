/* What workers say in the step loop, and the results that come of it. Exchange n of a plan's group
 * is step n. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/must.h"
#include "common/sampler.h"
#include "common/text.h"

enum {
    /* A closed link is usually followed at once by the news of an exit, which explains it. */
    EXIT_NEWS_MS = 20,
    /* Contributions' worth of memory that a broker needs, beside one for each worker. */
    BROKER_BUDGET = 4,
};

static void refuse(struct broker *broker, struct worker *worker, const char *reason)
{
    feed_end(broker, worker, END_REFUSED, reason);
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

/* Better said now than found out from the kernel, one kill at a time. */
static bool fits_in_memory(const struct broker *broker, const struct hello *hello,
                           struct error *error)
{
    uint64_t gradients = 0;
    uint64_t state = min_u64(hello->state_size, MAX_BYTES);
    EACH (segment, &hello->spec, segments)
        gradients += segment_dense_size(segment);
    uint32_t copies = broker->workers_count + BROKER_BUDGET;
    /* One more is for a save or a joiner. */
    uint32_t states = 1 + (hello->gpu == 0 ? broker->workers_count : 0);
    return broker->config.memory == 0 ||
           gradients * copies + state * states <= broker->config.memory ||
           FAIL(error,
                "its gradients have %" PRIu64 " MiB and its state %" PRIu64
                " MiB, and a node with %u worker%s needs %u times the one and %u times the other, "
                "but %s has %" PRIu64 " MiB of memory; give it more memory or fewer workers",
                gradients / MIB, state / MIB, broker->workers_count, plural(broker->workers_count),
                copies, states, broker->config.name, broker->config.memory / MIB);
}

static void on_hello(struct broker *broker, struct worker *worker, struct message *message)
{
    struct error error;
    worker->start++;
    worker->trainee.hello = message_ref(message);
    worker->trainee.served = message->hello.spec.async;
    worker->trainee.digest = codec_digest(&spec_schema, &message->hello.spec);
    if (!spec_check(&message->hello.spec, &error) ||
        !fits_in_memory(broker, &message->hello, &error))
        refuse(broker, worker, error.text);
    report_soon(broker);
}

static struct whereabouts read_beacon(const struct message *hello)
{
    if (hello == NULL || hello->data.size != sizeof(struct beacon) || hello->data.offset != 0)
        return (struct whereabouts){0};
    const struct beacon *beacon = (const void *)span_bytes(hello->data);
    uint64_t step = beacon->step;
    uint64_t slot = beacon->slot;
    return (struct whereabouts){step != 0, step != 0 && slot != 0, step - 1, (uint32_t)slot - 1};
}

void steps_detach(struct broker *broker, struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    if (planned != NULL && cover_length(planned->slots) > 0)
        worker->bench.step = broker->head;
    if (worker->trainee.copying)
        broker->copy_ordered_at_ms = 0;
    worker->process.last_seen = read_beacon(worker->trainee.hello);
    maps_forget(worker);
    agent_stand_down(broker, worker);
    message_unref(worker->trainee.hello);
    worker->trainee = (struct trainee){0};
    broker->report_at_ms = min_u64(broker->report_at_ms, broker->now_ms + EXIT_NEWS_MS);
}

/* False if it is not a possible one. */
static bool on_contribution(struct broker *broker, struct worker *worker,
                            const struct message *message)
{
    const struct contribute *contribute = &message->contribute;
    struct input input = {contribute->slots, message->data, message->rows, contribute->draft};
    bool assigned = trainee_was_assigned(&worker->trainee, contribute);
    /* It has done its part even if the plan is over. */
    if (assigned)
        worker->trainee.delivered += cover_length(contribute->slots);
    return broker->steps == NULL || contribute->plan != broker->plan->number ||
           (assigned &&
            group_contribute(broker->steps, contribute->state.step, &broker->plan->table, &input));
}

static bool on_draft(struct broker *broker, const struct worker *worker,
                     const struct message *message)
{
    const struct draft *draft = &message->draft;
    struct input input = {draft->of.slots, message->data, .draft = draft->of.draft};
    return broker->steps == NULL || draft->of.plan != broker->plan->number ||
           (trainee_was_assigned(&worker->trainee, &draft->of) &&
            worker->trainee.assigned.draft_size > 0 &&
            group_draft(broker->steps, draft->of.state.step, &input, draft->ranges,
                        draft->ranges_count));
}

static void on_delivery(struct broker *broker, struct worker *worker, const struct message *message)
{
    if ((message->type == MSG_CONTRIBUTE && !on_contribution(broker, worker, message)) ||
        (message->type == MSG_DRAFT && !on_draft(broker, worker, message)) ||
        (message->type == MSG_OFFER && !crew_steps_on_offer(broker, worker, message)) ||
        (message->type == MSG_PORTION && !crew_steps_on_portion(broker, worker, message)))
        refuse(broker, worker,
               "it delivered slots that are not its own; use one version of Paceline for the whole "
               "job");
}

static void on_not_finite(struct broker *broker, struct worker *worker,
                          const struct not_finite *news)
{
    const struct spec *spec = &worker->trainee.hello->hello.spec;
    struct error so_far = {""};
    if (news->segment >= spec->segments_count)
        return;
    if (news->count > 1)
        error_set(&so_far, " (%" PRIu64 " such slots there so far)", news->count);
    worker->trainee.suspect_step = news->where.step + 1;
    struct note *note = report_note(
        broker, EVENT_GRADIENT_NOT_FINITE, worker,
        "slot %u of step %" PRIu64 " gave a NaN or an infinity for %s, on %s%s; it holds %s",
        news->where.slot, news->where.step, spec->segments[news->segment].name, worker->name,
        so_far.text, sampler_describe(spec, news->where.step, news->where.slot).text);
    if (note != NULL)
        note->blamed = news->where;
}

static void on_progress(struct broker *broker, struct worker *worker, struct progress progress)
{
    worker->process.has_stepped |= worker->trainee.progress.state.plan != 0 &&
                                   progress.state.step > worker->process.lowest_head;
    worker->process.step = progress.state.step;
    worker->trainee.progress = progress;
    attendance_on_progress(worker);
    worker->trainee.loading &= !names_equal(progress.state, worker->trainee.given);
    if (progress.state.step > broker->progress.state.step &&
        lineage_holds(&broker->plan->lineage, progress.state)) {
        broker->progress = progress;
        if (!worker->trainee.hello->hello.spec.async)
            readings_on_progress(broker);
    }
}

/* A SNAPSHOT, or the news that there is none. */
static void on_snapshot(struct broker *broker, struct worker *worker, struct message *message)
{
    struct trainee *trainee = &worker->trainee;
    struct no_snapshot failure = message->type == MSG_NO_SNAPSHOT
                                     ? message->no_snapshot
                                     : (struct no_snapshot){message->snapshot, message->unmapped};
    bool made = message->data.buffer != NULL;
    bool parts = save_is_parting(failure.id.save);
    trainee->snapshots -= trainee->snapshots > 0 && (!parts || trainee->served);
    if (failure.problem == NULL)
        failure.problem = "it sent none";
    if (failure.id.save.attempt == 0) {
        trainee->copying = false;
        broker->copy_ordered_at_ms = 0;
        if (made)
            donor_keep(broker, failure.id.save.state, message->data);
        else
            donor_on_failure(broker, worker, failure.problem);
        return;
    }
    if (parts && made && trainee->withholds && !trainee->served) {
        parting_withhold(broker, worker, message);
        return;
    }
    bool wanted = !parts || parting_on_snapshot(broker, worker, failure.id, made);
    if (!made)
        saves_on_failure(broker, worker, &failure);
    else if (wanted)
        saves_on_snapshot(broker, message);
}

/* It will apply none of the results that it has been sent, nor save the states they lead to. */
static void on_departure(const struct broker *broker, struct trainee *trainee)
{
    struct state_name state = trainee->progress.state;
    trainee->departing = true;
    trainee->stranded = false;
    if (trainee->holds.plan == 0 || names_equal(state, trainee->given))
        return;
    bool stands = !trainee->loading && lineage_holds(&broker->plan->lineage, state);
    trainee->holds = stands ? state : (struct state_name){0};
    trainee->given = state;
    trainee->snapshots = 0;
    trainee->parting_until_ms = 0;
}

void steps_on_message(struct broker *broker, struct worker *worker, struct message *message)
{
    if (message->type == MSG_HELLO && worker->trainee.hello == NULL)
        on_hello(broker, worker, message);
    worker->trainee.timesheet.owing = false;
    if (message->type == MSG_STOP) {
        broker->wants_stop = true;
        broker->stop_at = broker->stop_at == 0 ? message->stop.at : broker->stop_at;
        worker->trainee.stop = message->stop;
    }
    worker->trainee.dry |= message->type == MSG_DRY;
    worker->trainee.retiring |= message->type == MSG_RETIRE;
    if (message->type == MSG_RETIRE && message->retire.for_good && !worker->trainee.departing)
        on_departure(broker, &worker->trainee);
    if (message->type == MSG_SECURE)
        parting_on_secure(broker, worker, &message->secure);
    if (message->type == MSG_LEAVE) {
        worker->trainee.away = message->leave.away;
        worker->trainee.securing = 0;
        if (!message->leave.away) {
            worker->trainee.parting_until_ms = worker->trainee.fingerprint_until_ms = 0;
            worker->trainee.withholds = false;
            parting_settle_withheld(broker, worker, false);
        }
        maps_forget(worker);
    }
    if (message->type == MSG_STOP || message->type == MSG_RETIRE || message->type == MSG_LEAVE ||
        message->type == MSG_DRY)
        report_soon(broker);
    if (message->type == MSG_MAP_ASK)
        maps_on_ask(worker, message);
    if (message->type == MSG_METRICS)
        readings_on_metrics(broker, &message->metrics);
    if (worker->trainee.hello == NULL)
        return;
    if (!worker->trainee.ended && !agent_on_message(broker, worker, message))
        refuse(
            broker, worker,
            "it pushed what does not fit the job; use one version of Paceline for the whole job");
    if (!worker->trainee.admitted)
        return;
    if (message->type == MSG_NOT_FINITE)
        on_not_finite(broker, worker, &message->not_finite);
    if (message->type == MSG_PROGRESS)
        on_progress(broker, worker, message->progress);
    if (!worker->trainee.ended)
        on_delivery(broker, worker, message);
    if (message->type == MSG_CREW_NEWS)
        crew_on_news(broker, worker, &message->crew_news);
    if (message->type == MSG_END)
        refuse(broker, worker, message->end.reason);
    if (message->type == MSG_FINGERPRINT)
        checks_on_fingerprint(broker, worker, message);
    if (message->type == MSG_SNAPSHOT || message->type == MSG_NO_SNAPSHOT)
        on_snapshot(broker, worker, message);
    attendance_on_delivery(broker, worker);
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
        if (node->excluded)
            continue;
        *APPEND(&members, items) = (struct group_member){node->incarnation, plan_node_slots(node),
                                                         node->owner, node->workers_count > 0};
        has_slots |= cover_length(plan_node_slots(node)) > 0;
    }
    if (has_slots && !broker_is_excluded(broker))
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
        const struct plan_worker *planned = broker_planned(broker, worker);
        if (!lineage_holds(lineage, trainee->holds))
            trainee->holds = (struct state_name){0};
        if (planned != NULL && planned->reloads) {
            trainee->holds = (struct state_name){0};
            state_copy_clear(&broker->copy);
        }
        if (planned != NULL && planned->given_up && !trainee->ended)
            refuse(broker, worker,
                   "its state has twice differed from the other workers'; check its machine's "
                   "memory and processors");
        trainee->needs_from = broker->head;
        trainee->stranded = false;
        trainee->crewman.portions = 0;
        worker->process.lowest_head = min_u64(worker->process.lowest_head, broker->head);
        attendance_on_plan(broker, worker);
    }
    if (job_has_ended(broker->plan->outcome) && broker->job_ended_at_ms == 0)
        broker->job_ended_at_ms = broker->now_ms;
    open_group(broker);
}

/* The oldest state that a worker here may still have to go on from. */
static uint64_t oldest_wanted(const struct broker *broker)
{
    uint64_t oldest = NEVER;
    EACH (worker, broker, workers) {
        const struct trainee *trainee = &worker->trainee;
        if (trainee_awaits_state(trainee))
            oldest = min_u64(oldest, trainee->needs_from);
        else if (trainee_is_active(trainee) && !trainee_needs_state(trainee))
            oldest = min_u64(oldest, trainee->holds.step);
    }
    return oldest;
}

static enum log_readers find_readers(const struct broker *broker)
{
    const struct plan *plan = broker->plan;
    const struct plan_node *own = plan_find_node(plan, broker->config.incarnation);
    enum log_readers readers = LOG_HOLDERS;
    EACH (node, plan, nodes) {
        if (node->workers_count > 0 && !node->has_state && own != NULL && own->has_state)
            return LOG_JOINERS;
        EACH (worker, node, workers)
            if (cover_length(worker->slots) == 0)
                readers = LOG_FOLLOWERS;
    }
    return readers;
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
        log_trim(&broker->log, oldest_wanted(broker), find_readers(broker));
        broker->head = max_u64(broker->head, result.name.step);
        span_drop(&outcome.data);
        span_drop(&outcome.rows);
    }
}

void steps_advance(struct broker *broker)
{
    if (broker->steps != NULL)
        take_results(broker);
    EACH (worker, broker, workers) {
        struct trainee *trainee = &worker->trainee;
        if (trainee->hello == NULL)
            continue;
        if (!trainee->admitted && !trainee->ended &&
            trainee->digest == broker->guide->spec_digest) {
            trainee->admitted = worker->process.was_admitted = true;
            worker->process.startup_ms = broker->now_ms - worker->process.started_at_ms;
            /* The coordinator has the last worker that retires save, and then lets it go. */
            trainee->retiring |= worker->process.only_saves;
            message_unref(broker->admitted_hello);
            broker->admitted_hello = message_ref(trainee->hello);
            trainee->needs_from = broker->head;
            report_soon(broker);
        }
        if (!trainee->ended)
            feed(broker, worker);
        maps_advance(broker, worker);
        attendance_advance(broker, worker);
    }
}

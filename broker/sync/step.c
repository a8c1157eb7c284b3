/* What workers say in the step loop, and the results that come of it. Allreduce n of a plan's group
 * is step n. */
#include <stdlib.h>

#include "broker/core.h"
#include "common/tensor/sampler.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    /* A closed link is usually followed at once by the news of an exit, which explains it. */
    EXIT_NEWS_MS = 20,
    /* Contributions' worth of memory that a broker needs, beside one for each worker. */
    BROKER_BUDGET = 4,
};

static void refuse(struct broker *broker, struct worker *worker, const char *reason)
{
    session_end(broker, worker, END_REFUSED, reason);
    worker->process.refused = true;
    xreplace(&worker->process.error, "%s was refused: %s", worker->name, reason);
    broker_event_note(broker, EVENT_WORKER_REFUSED, worker, "%s", worker->process.error);
}

void steps_on_refusal(struct broker *broker, const struct refusal *refusal)
{
    EACH (worker, broker, workers)
        if (worker->session.hello != NULL && !worker->session.admitted && !worker->session.ended &&
            worker->session.digest == refusal->spec_digest)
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
    worker->session.hello = message_ref(message);
    worker->session.served = message->hello.spec.async;
    worker->session.digest = codec_digest(&spec_schema, &message->hello.spec);
    if (!spec_check(&message->hello.spec, &error) ||
        !fits_in_memory(broker, &message->hello, &error))
        refuse(broker, worker, error.text);
    heartbeat_soon(broker);
}

static struct position read_progress_word(const struct message *hello)
{
    if (hello == NULL || hello->data.size != sizeof(struct progress_word) ||
        hello->data.offset != 0)
        return (struct position){0};
    const struct progress_word *progress_word = (const void *)span_bytes(hello->data);
    uint64_t step = progress_word->step;
    uint64_t slot = progress_word->slot;
    return (struct position){step != 0, step != 0 && slot != 0, step - 1, (uint32_t)slot - 1};
}

void steps_detach(struct broker *broker, struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    if (planned != NULL && range_length(planned->slots) > 0)
        worker->backoff.step = broker->head;
    if (worker->session.copying)
        broker->copy_ordered_at_ms = 0;
    worker->process.last_seen = read_progress_word(worker->session.hello);
    map_proxy_forget(worker);
    ps_client_abandon(broker, worker);
    message_unref(worker->session.hello);
    worker->session = (struct session){0};
    broker->heartbeat_at_ms = min_u64(broker->heartbeat_at_ms, broker->now_ms + EXIT_NEWS_MS);
}

/* False if it is not a possible one. */
static bool on_contribution(struct broker *broker, struct worker *worker,
                            const struct message *message)
{
    const struct contribute *contribute = &message->contribute;
    struct input input = {contribute->slots, message->data, message->rows, contribute->early_send};
    bool assigned = session_was_assigned(&worker->session, contribute);
    /* It has done its part even if the plan is over. */
    if (assigned)
        worker->session.delivered += range_length(contribute->slots);
    return broker->steps == NULL || contribute->plan != broker->plan->number ||
           (assigned &&
            comm_contribute(broker->steps, contribute->state.step, &broker->plan->table, &input));
}

static bool on_early_send(struct broker *broker, const struct worker *worker,
                          const struct message *message)
{
    const struct early_send *early_send = &message->early_send;
    struct input input = {early_send->of.slots, message->data,
                          .early_send = early_send->of.early_send};
    return broker->steps == NULL || early_send->of.plan != broker->plan->number ||
           (session_was_assigned(&worker->session, &early_send->of) &&
            worker->session.assigned.early_size > 0 &&
            comm_send_early(broker->steps, early_send->of.state.step, &input, early_send->ranges,
                            early_send->ranges_count));
}

static void on_delivery(struct broker *broker, struct worker *worker, const struct message *message)
{
    if ((message->type == MSG_CONTRIBUTE && !on_contribution(broker, worker, message)) ||
        (message->type == MSG_EARLY_SEND && !on_early_send(broker, worker, message)) ||
        (message->type == MSG_NCCL_READY && !nccl_step_on_ready(broker, worker, message)) ||
        (message->type == MSG_HOST_CHUNK && !nccl_step_on_host_chunk(broker, worker, message)))
        refuse(broker, worker,
               "it delivered slots that are not its own; use one version of Paceline for the whole "
               "job");
}

static void on_not_finite(struct broker *broker, struct worker *worker,
                          const struct not_finite *news)
{
    const struct spec *spec = &worker->session.hello->hello.spec;
    struct strbuf so_far = {""};
    if (news->segment >= spec->segments_count)
        return;
    if (news->count > 1)
        strbuf_set(&so_far, " (%" PRIu64 " such slots there so far)", news->count);
    worker->session.suspect_step = news->where.step + 1;
    struct node_event *node_event = broker_event_note(
        broker, EVENT_GRADIENT_NOT_FINITE, worker,
        "slot %u of step %" PRIu64 " gave a NaN or an infinity for %s, on %s%s; it holds %s",
        news->where.slot, news->where.step, spec->segments[news->segment].name, worker->name,
        so_far.text, sampler_describe(spec, news->where.step, news->where.slot).text);
    if (node_event != NULL)
        node_event->blamed = news->where;
}

static void on_progress(struct broker *broker, struct worker *worker, struct progress progress)
{
    worker->process.has_stepped |= worker->session.progress.state.plan != 0 &&
                                   progress.state.step > worker->process.lowest_head;
    worker->process.step = progress.state.step;
    worker->session.progress = progress;
    liveness_on_progress(worker);
    worker->session.loading &= !versions_equal(progress.state, worker->session.given);
    if (progress.state.step > broker->progress.state.step &&
        lineage_contains(&broker->plan->lineage, progress.state)) {
        broker->progress = progress;
        if (!worker->session.hello->hello.spec.async)
            metrics_on_progress(broker);
    }
}

/* A SNAPSHOT, or the news that there is none. */
static void on_snapshot(struct broker *broker, struct worker *worker, struct message *message)
{
    struct session *session = &worker->session;
    struct no_snapshot failure = message->type == MSG_NO_SNAPSHOT
                                     ? message->no_snapshot
                                     : (struct no_snapshot){message->snapshot, message->unmapped};
    bool made = message->data.buffer != NULL;
    bool parts = is_exit_save(failure.id.save);
    session->snapshots -= session->snapshots > 0 && (!parts || session->served);
    if (failure.problem == NULL)
        failure.problem = "it sent none";
    if (failure.id.save.plan == 0) {
        session->copying = false;
        broker->copy_ordered_at_ms = 0;
        if (made)
            donor_keep(broker, failure.id.save.state, message->data);
        else
            donor_on_failure(broker, worker, failure.problem);
        return;
    }
    if (parts && made && session->withholds && !session->served) {
        exit_save_withhold(broker, worker, message);
        return;
    }
    bool wanted = !parts || exit_save_on_snapshot(broker, worker, failure.id, made);
    if (!made)
        saves_on_failure(broker, worker, &failure);
    else if (wanted)
        saves_on_snapshot(broker, message);
}

/* It will apply none of the results that it has been sent, nor save the states they lead to. */
static void on_departure(const struct broker *broker, struct session *session)
{
    struct state_version state = session->progress.state;
    session->departing = true;
    session->needs_snapshot = false;
    if (session->holds.plan == 0 || versions_equal(state, session->given))
        return;
    bool is_valid = !session->loading && lineage_contains(&broker->plan->lineage, state);
    session->holds = is_valid ? state : (struct state_version){0};
    session->given = state;
    session->snapshots = 0;
    session->exit_save_until_ms = 0;
}

void steps_on_message(struct broker *broker, struct worker *worker, struct message *message)
{
    if (message->type == MSG_HELLO && worker->session.hello == NULL)
        on_hello(broker, worker, message);
    worker->session.timers.busy = false;
    if (message->type == MSG_STOP) {
        broker->wants_stop = true;
        broker->stop_at = broker->stop_at == 0 ? message->stop.at : broker->stop_at;
        worker->session.stop = message->stop;
    }
    worker->session.dry |= message->type == MSG_DRY;
    worker->session.retiring |= message->type == MSG_RETIRE;
    if (message->type == MSG_RETIRE && message->retire.for_good && !worker->session.departing)
        on_departure(broker, &worker->session);
    if (message->type == MSG_SECURE)
        exit_save_on_secure(broker, worker, &message->secure);
    if (message->type == MSG_LEAVE) {
        worker->session.away = message->leave.away;
        worker->session.securing = 0;
        if (!message->leave.away) {
            worker->session.exit_save_until_ms = worker->session.fingerprint_until_ms = 0;
            worker->session.withholds = false;
            exit_save_settle_withheld(broker, worker, false);
        }
        map_proxy_forget(worker);
    }
    if (message->type == MSG_STOP || message->type == MSG_RETIRE || message->type == MSG_LEAVE ||
        message->type == MSG_DRY)
        heartbeat_soon(broker);
    if (message->type == MSG_MAP_ASK)
        map_proxy_on_ask(worker, message);
    if (message->type == MSG_METRICS)
        metrics_add_logged(broker, &message->metrics);
    if (worker->session.hello == NULL)
        return;
    if (!worker->session.ended && !ps_client_on_message(broker, worker, message))
        refuse(
            broker, worker,
            "it pushed what does not fit the job; use one version of Paceline for the whole job");
    if (!worker->session.admitted)
        return;
    if (message->type == MSG_NOT_FINITE)
        on_not_finite(broker, worker, &message->not_finite);
    if (message->type == MSG_PROGRESS)
        on_progress(broker, worker, message->progress);
    if (!worker->session.ended)
        on_delivery(broker, worker, message);
    if (message->type == MSG_NCCL_EVENT)
        nccl_comm_on_event(broker, worker, &message->nccl_event);
    if (message->type == MSG_END)
        refuse(broker, worker, message->end.reason);
    if (message->type == MSG_FINGERPRINT)
        fingerprints_add(broker, worker, message);
    if (message->type == MSG_SNAPSHOT || message->type == MSG_NO_SNAPSHOT)
        on_snapshot(broker, worker, message);
    liveness_on_delivery(broker, worker);
}

static void open_comm(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct {
        struct comm_member *items;
        uint32_t items_count;
    } members = {0};
    bool has_slots = false;
    EACH (node, plan, nodes) {
        if (node->excluded)
            continue;
        *APPEND(&members, items) = (struct comm_member){node->incarnation, plan_node_slots(node),
                                                        node->owner, node->workers_count > 0};
        has_slots |= range_length(plan_node_slots(node)) > 0;
    }
    if (has_slots && !broker_is_excluded(broker))
        broker->steps = comm_new(&(struct comm_config){.id = STEP_COMM(plan->number),
                                                       .members = members.items,
                                                       .members_count = members.items_count,
                                                       .slots = plan->slots,
                                                       .exact = plan->exact,
                                                       .first_sequence = plan->base.step,
                                                       .table = &plan->table,
                                                       .resources = broker_comm_resources(broker)});
    free(members.items);
}

void steps_on_plan(struct broker *broker)
{
    const struct lineage *lineage = &broker->plan->lineage;
    result_log_purge(&broker->result_log, lineage);
    if (!lineage_contains(lineage, broker->copy.version))
        state_copy_clear(&broker->copy);
    if (!lineage_contains(lineage, broker->progress.state))
        broker->progress.state = (struct state_version){0};
    broker->head = broker->plan->base.step;

    EACH (worker, broker, workers) {
        struct session *session = &worker->session;
        const struct plan_worker *planned = broker_planned(broker, worker);
        if (!lineage_contains(lineage, session->holds))
            session->holds = (struct state_version){0};
        if (planned != NULL && planned->reloads) {
            session->holds = (struct state_version){0};
            state_copy_clear(&broker->copy);
        }
        if (planned != NULL && planned->given_up && !session->ended)
            refuse(broker, worker,
                   "its state has twice differed from the other workers'; check its machine's "
                   "memory and processors");
        session->needs_from = broker->head;
        session->needs_snapshot = false;
        session->nccl_rank.host_chunks = 0;
        worker->process.lowest_head = min_u64(worker->process.lowest_head, broker->head);
        liveness_on_plan(broker, worker);
    }
    if (job_has_ended(broker->plan->outcome) && broker->job_ended_at_ms == 0)
        broker->job_ended_at_ms = broker->now_ms;
    open_comm(broker);
}

/* The oldest state that a worker here may still have to go on from. */
static uint64_t oldest_wanted(const struct broker *broker)
{
    uint64_t oldest = NEVER;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        if (session_awaits_state(session))
            oldest = min_u64(oldest, session->needs_from);
        else if (session_is_active(session) && !session_needs_state(session))
            oldest = min_u64(oldest, session->holds.step);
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
            if (range_length(worker->slots) == 0)
                readers = LOG_FOLLOWERS;
    }
    return readers;
}

static void take_results(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    if (comm_advance(broker->steps))
        broker->wake_at_ms = broker->now_ms;
    if (comm_failure(broker->steps) != NULL)
        broker_fail(broker, comm_failure(broker->steps));
    for (struct outcome outcome; comm_take(broker->steps, &outcome);) {
        struct result result = {{outcome.sequence + 1, plan->number},
                                lineage_at(&plan->lineage, outcome.sequence)};
        result_log_add(&broker->result_log, result, outcome.data, outcome.rows);
        result_log_trim(&broker->result_log, oldest_wanted(broker), find_readers(broker));
        broker->head = max_u64(broker->head, result.version.step);
        span_drop(&outcome.data);
        span_drop(&outcome.rows);
    }
}

void steps_advance(struct broker *broker)
{
    if (broker->steps != NULL)
        take_results(broker);
    EACH (worker, broker, workers) {
        struct session *session = &worker->session;
        if (session->hello == NULL)
            continue;
        if (!session->admitted && !session->ended &&
            session->digest == broker->last_reply->spec_digest) {
            session->admitted = worker->process.was_admitted = true;
            worker->process.startup_ms = broker->now_ms - worker->process.started_at_ms;
            /* The coordinator has the last worker that retires save, and then lets it go. */
            session->retiring |= worker->process.only_saves;
            message_unref(broker->admitted_hello);
            broker->admitted_hello = message_ref(session->hello);
            session->needs_from = broker->head;
            heartbeat_soon(broker);
        }
        if (!session->ended)
            send_commands(broker, worker);
        map_proxy_advance(broker, worker);
        liveness_advance(broker, worker);
    }
}

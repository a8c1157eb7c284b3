#include "broker/replica/replica.h"

#include "broker/checkpoint/fingerprints.h"
#include "broker/checkpoint/save.h"
#include "broker/replica/catch_up.h"
#include "broker/replica/donor.h"
#include "broker/replica/readiness.h"
#include "broker/replica/result_log.h"
#include "broker/replica/transfer_routing.h"
#include "broker/replica/unmerged.h"
#include "broker/transport/transfer.h"
#include "broker/workers/session.h"
#include "broker/workers/supervisor.h"
#include "common/tensor/snapshot.h"
#include "common/util/assert.h"

/* After the job's end no plan repairs a broken link, so a worker waits only this long for one. */
enum { LAST_LINK_MS = 10000 };

static void forget_local_steps(struct replica *replica)
{
    replica->local = (struct local_progress){0};
    replica->went_on_from = (struct state_version){0};
}

static void set_version(struct session *session, struct state_version version)
{
    session->replica.holds = session->replica.given = version;
    session->replica.uploaded = (struct state_version){0};
    session->replica.has_had_state = true;
    session->replica.needs_snapshot = false;
}

void replica_initialize(struct broker *broker, struct worker *worker)
{
    /* Only a new process has initial weights. */
    if (worker->session.replica.has_had_state) {
        supervisor_start_over(broker, worker);
        return;
    }
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_LOAD, .load = {.version = broker->plan->base}});
    set_version(&worker->session, broker->plan->base);
}

uint64_t replica_has_frozen(const struct session *session)
{
    return session->replica.has_had_state ? 0 : session->hello->hello.frozen;
}

/* A large state takes a while to load, and this says why. */
static void log_copy(struct broker *broker, const struct worker *worker)
{
    const struct state_copy *copy = &broker->donor.copy;
    struct strbuf text;
    uint64_t size = 0;
    for (uint32_t i = 0; i < copy->shares_count; i++)
        size += copy->shares[i].size;
    strbuf_set(&text, "%s loads the state of step %" PRIu64 ", from a copy of %.2f MiB",
               worker->name, copy->version.step, (double)size / MIB);
    if (size >= MIB && copy->version.step > 0)
        outbox_do(broker->outbox, DO_LOG, LEVEL_INFO, text.text);
    uint64_t own = replica_has_frozen(&worker->session);
    uint64_t loaded =
        copy->shares_count == 0 ? 0 : snapshot_frozen(copy->shares[copy->shares_count - 1]);
    strbuf_set(&text,
               "%s has made other frozen tensors than the job has, and gets the job's; to train on "
               "new ones, use another --dir",
               worker->name);
    if (own != 0 && loaded != 0 && own != loaded && copy->version.step > 0)
        outbox_do(broker->outbox, DO_LOG, LEVEL_INFO, text.text);
}

void replica_give_state(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    struct state_copy *copy = &broker->donor.copy;
    bool leads_on = copy->version.step >= session->replica.needs_from ||
                    result_log_find(&broker->result_log, copy->version.step + 1) != NULL;
    /* A copy that is no newer than the worker's state would only lead it to the same gap in the
     * log. */
    if (!state_copy_serves(copy, replica_has_frozen(session)) || !leads_on ||
        (session->replica.needs_snapshot && copy->version.step <= session->replica.holds.step))
        return;
    for (uint32_t i = 0; i < copy->shares_count; i++)
        broker_tell(
            broker, worker, CHANNEL_JOB,
            &(struct message){
                MSG_LOAD, .load = {copy->version, i, copy->shares_count},
                .data = snapshot_for(copy->shares[i],
                                     copy->shares_count == 1 ? replica_has_frozen(session) : 0)});
    log_copy(broker, worker);
    copy->used_at_ms = broker->now_ms;
    set_version(session, copy->version);
    session->replica.trained_to = copy->trained_to;
    forget_local_steps(&session->replica);
    session->replica.loading = true;
    fingerprints_on_load(worker);
    session->replica.lag_tracker =
        (struct lag_tracker){broker->now_ms, broker->head - copy->version.step, true};
}

void replica_give_result(struct broker *broker, struct worker *worker,
                         const struct logged_result *entry)
{
    struct replica *replica = &worker->session.replica;
    struct result result = entry->result;
    result.on_gpu |= versions_equal(replica->uploaded, result.version);
    result.is_overlapped = unmerged_has_gone_on(replica, result.version);
    if (!result.is_overlapped)
        forget_local_steps(replica);
    broker_tell(
        broker, worker, CHANNEL_JOB,
        &(struct message){MSG_RESULT, .result = result, .data = entry->data, .rows = entry->rows});
    set_version(&worker->session, entry->result.version);
}

/* A worker applies only a result that is valid and whose parent is its own state. */
static void give_results(struct broker *broker, struct worker *worker)
{
    struct session *session = &worker->session;
    for (;;) {
        saves_ask_if_due(broker, worker);
        fingerprints_ask_if_due(broker, worker);
        const struct logged_result *next =
            result_log_find(&broker->result_log, session->replica.holds.step + 1);
        bool on_course = lineage_contains(&broker->plan->lineage, session->progress.state);
        if (next == NULL || !versions_equal(next->result.parent, session->replica.holds) ||
            !on_course ||
            session->replica.holds.step >= session->progress.state.step + RESULT_WINDOW)
            return;
        /* A worker can replay the local steps that it lacks, but cannot take any back. */
        if (session->replica.local.entered > next->result.version.step &&
            !unmerged_has_gone_on(&session->replica, next->result.version)) {
            replica_discard(worker);
            broker_wake_now(broker);
            return;
        }
        replica_give_result(broker, worker, next);
    }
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

bool replica_bring_up_to_date(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    bool job_ended = job_has_ended(plan->outcome);
    /* A worker that departs applies nothing more, but can still save what it has. */
    if (session->departing && session->replica.holds.plan != 0) {
        saves_ask_if_due(broker, worker);
        fingerprints_ask_if_due(broker, worker);
    }
    if (session->departing)
        return false;
    if (session_needs_state(session) && job_ended && final_state_is_out_of_reach(broker)) {
        session_end(broker, worker, END_WITHOUT_STATE,
                    "the job ended while this worker was behind");
        return false;
    }
    if (session_needs_state(session) && planned != NULL && planned->init_source)
        replica_initialize(broker, worker);
    else if (session_awaits_state(session))
        replica_give_state(broker, worker);
    else
        session->replica.needs_from = broker->head;
    if (session->replica.holds.plan == 0)
        return false;
    give_results(broker, worker);
    if (job_ended && versions_equal(session->replica.holds, plan->base))
        session_end(broker, worker, END_COMPLETE, NULL);
    return !job_ended;
}

void replica_discard(struct worker *worker)
{
    worker->session.replica.holds = (struct state_version){0};
    forget_local_steps(&worker->session.replica);
}

void replica_keep_initial_weights(struct worker *worker)
{
    worker->session.replica.has_had_state = false;
}

void replica_on_upload(struct worker *worker, struct state_version result)
{
    worker->session.replica.uploaded = result;
}

void replica_on_weights(struct worker *worker)
{
    worker->session.replica.has_had_state = true;
}

void replica_on_admission(const struct broker *broker, struct worker *worker)
{
    worker->session.replica.needs_from = broker->head;
}

void replica_on_progress(struct worker *worker)
{
    struct session *session = &worker->session;
    session->replica.loading &= !versions_equal(session->progress.state, session->replica.given);
}

void replica_on_departure(const struct broker *broker, struct worker *worker)
{
    struct replica *replica = &worker->session.replica;
    struct state_version state = worker->session.progress.state;
    replica->needs_snapshot = false;
    forget_local_steps(replica);
    if (worker->session.progress.is_unmerged) {
        replica_discard(worker);
        saves_cancel_orders(worker);
    }
    if (replica->holds.plan == 0 || versions_equal(state, replica->given))
        return;
    bool is_valid = !replica->loading && lineage_contains(&broker->plan->lineage, state);
    replica->holds = is_valid ? state : (struct state_version){0};
    replica->given = state;
    saves_cancel_orders(worker);
}

/* Returns the oldest step from which a worker here may still have to replay. */
static uint64_t oldest_wanted(const struct broker *broker)
{
    uint64_t oldest = NEVER;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        if (session_awaits_state(session))
            oldest = min_u64(oldest, session->replica.needs_from);
        else if (session_is_active(session) && !session_needs_state(session))
            oldest = min_u64(oldest, session->replica.holds.step);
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

void replicas_add_result(struct broker *broker, struct result result, struct span data,
                         struct span rows)
{
    ASSERT(result.version.plan == broker->plan->number);
    result_log_add(&broker->result_log, result, data, rows);
    result_log_trim(&broker->result_log, oldest_wanted(broker), find_readers(broker));
    broker_raise_head(broker, result.version.step);
}

void replicas_drop_applied(struct broker *broker, uint64_t step)
{
    if (broker->result_log.count == 0 || find_readers(broker) != LOG_HOLDERS)
        return;
    /* Under a new plan, a node may still lack the results that lead to the base. */
    if (step <= broker->plan->base.step)
        return;
    step = min_u64(step, oldest_wanted(broker));
    /* A worker that is about to depart is taken back to the state that it has really reached. */
    EACH (worker, broker, workers)
        if (session_is_active(&worker->session))
            step = min_u64(step, worker->session.progress.state.step);
    result_log_drop_up_to(&broker->result_log, step);
}

void replicas_on_plan(struct broker *broker)
{
    const struct lineage *lineage = &broker->plan->lineage;
    result_log_purge(&broker->result_log, lineage);
    if (!lineage_contains(lineage, broker->donor.copy.version))
        state_copy_clear(&broker->donor.copy);
    EACH (worker, broker, workers) {
        const struct plan_worker *planned = broker_planned(broker, worker);
        struct replica *replica = &worker->session.replica;
        bool reloads = planned != NULL && planned->reloads;
        if (reloads || !lineage_contains(lineage, replica->holds))
            replica_discard(worker);
        if (reloads)
            state_copy_clear(&broker->donor.copy);
        replica->needs_from = broker->head;
        replica->needs_snapshot = false;
        readiness_on_plan(broker, worker);
    }
    catch_up_on_plan(broker);
}

void replicas_init(struct broker *broker)
{
    broker->result_log.usual_bytes = broker->config.log_bytes;
}

void replicas_clear(struct broker *broker)
{
    result_log_clear(&broker->result_log);
    state_copy_clear(&broker->donor.copy);
    free(broker->donor.problem);
    catch_up_clear(&broker->catch_up);
    transfer_reset(&broker->copy_tasks.transfer);
    transfers_clear(broker);
}

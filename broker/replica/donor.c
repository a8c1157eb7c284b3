#include "broker/replica/donor.h"

#include "broker/checkpoint/save.h"
#include "broker/checkpoint/share_cache.h"
#include "broker/replica/objects.h"
#include "broker/replica/result_log.h"
#include "broker/workers/liveness.h"
#include "common/tensor/snapshot.h"
#include "common/util/xalloc.h"

enum {
    /* A copy takes as much memory as the state, so it is kept only while it is in use. */
    COPY_LIFETIME_MS = 2000,
    /* A worker that takes longer for a snapshot than both this and the patience may be stuck, so
     * another is asked. */
    COPY_PATIENCE_MS = 2000,
    /* After a copy for which there was no memory, other nodes are asked for this long. */
    NO_MEMORY_PAUSE_MS = 3000,
};

void state_copy_clear(struct state_copy *copy)
{
    while (copy->shares_count > 0)
        span_drop(&copy->shares[--copy->shares_count]);
    copy->version = (struct state_version){0};
    copy->trained_to = 0;
}

bool state_copy_serves(const struct state_copy *copy, uint64_t has_frozen)
{
    return copy->shares_count > 1 ||
           (copy->shares_count == 1 && snapshot_for(copy->shares[0], has_frozen).buffer != NULL);
}

void donor_keep(struct broker *broker, struct state_version version, struct span snapshot)
{
    struct state_copy *copy = &broker->donor.copy;
    if (!lineage_contains(&broker->plan->lineage, version) || snapshot.buffer == NULL ||
        version.step < copy->version.step)
        return;
    free(broker->donor.problem);
    broker->donor.problem = NULL;
    state_copy_clear(copy);
    copy->version = version;
    copy->shares[copy->shares_count++] = span_ref(snapshot);
    copy->used_at_ms = broker->now_ms;
}

enum { WARM_UP_MS = 10000, STANDSTILL_MS = 2000 };

static bool is_better_donor(const struct broker *broker, const struct worker *one,
                            const struct worker *other)
{
    bool responsive = liveness_is_responsive(broker, one);
    if (responsive != liveness_is_responsive(broker, other))
        return responsive;
    if (one->session.replica.trained_to != other->session.replica.trained_to)
        return one->session.replica.trained_to > other->session.replica.trained_to;
    if (one->session.replica.warm_by_ms != other->session.replica.warm_by_ms)
        return one->session.replica.warm_by_ms > other->session.replica.warm_by_ms;
    return one->session.progress.state.step > other->session.progress.state.step;
}

/* Page faults cost more than the copy itself. So while steps go on, the worker first prefaults its
 * buffer in the background. */
static bool is_warming_up(struct broker *broker, struct session *session)
{
    if (!session->progress.cold || plan_has_local_steps(broker->plan) ||
        range_length(session->sync.assigned.slots) == 0 ||
        broker_is_due(broker, broker->timeline.moved_ms + STANDSTILL_MS))
        return false;
    if (broker->now_ms > session->replica.warm_by_ms + WARM_UP_MS ||
        session->replica.warm_by_ms == 0)
        session->replica.warm_by_ms = broker->now_ms + WARM_UP_MS;
    return !broker_is_due(broker, session->replica.warm_by_ms);
}

bool donor_order_copy(struct broker *broker, uint64_t from_step, uint64_t has_frozen)
{
    struct worker *best = NULL;
    bool will_merge = false;
    if (donor_problem(broker) != NULL)
        return false;
    if (broker->donor.ordered_at_ms != 0 &&
        !broker_is_due(broker, broker->donor.ordered_at_ms +
                                   max_u64(COPY_PATIENCE_MS, broker->last_reply->patience_ms)))
        return true;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        if (session->replica.holds.plan == 0 || session->replica.holds.step < from_step ||
            session->ended || session->replica.donating || session->away)
            continue;
        const struct plan_worker *planned = broker_planned(broker, worker);
        if (session->replica.local.is_unmerged)
            will_merge |= planned != NULL && range_length(planned->slots) > 0;
        else if (best == NULL || is_better_donor(broker, worker, best))
            best = worker;
    }
    broker->donor.awaits_merge_until_ms =
        best == NULL && will_merge ? broker->now_ms + 2 * (uint64_t)HEARTBEAT_MS : 0;
    if (best == NULL)
        return will_merge;
    if (is_warming_up(broker, &best->session))
        return true;
    best->session.replica.warm_by_ms = 0;
    struct share_id whole = {.save.state = best->session.replica.holds, .shares = 1};
    broker_tell(broker, best, CHANNEL_JOB,
                &(struct message){MSG_DONATE, .donate = {whole, has_frozen}});
    best->session.replica.donating = true;
    best->session.replica.donated_to = best->session.replica.trained_to;
    saves_expect_snapshot(best);
    broker->donor.ordered_at_ms = max_u64(broker->now_ms, 1);
    return true;
}

bool donor_awaits_merge(const struct broker *broker)
{
    return broker->now_ms < broker->donor.awaits_merge_until_ms;
}

static bool has_last_step(const struct broker *broker)
{
    const struct state_copy *copy = &broker->donor.copy;
    return copy->version.step + 1 == broker->plan->local.total_steps && state_copy_serves(copy, 0);
}

void donor_keep_last_step(struct broker *broker)
{
    if (!has_last_step(broker))
        donor_order_copy(broker, broker->head, 0);
}

static struct blob find_state(struct broker *broker, struct state_version wanted,
                              uint64_t has_frozen)
{
    struct state_copy *copy = &broker->donor.copy;
    bool any = wanted.plan == 0;
    if (copy->shares_count == 1 && state_copy_serves(copy, has_frozen) &&
        (any ? copy->version.step >= wanted.step : versions_equal(copy->version, wanted))) {
        copy->used_at_ms = broker->now_ms;
        return (struct blob){FRAGMENT_DATA, .names.version = copy->version,
                             .data = snapshot_for(copy->shares[0], has_frozen)};
    }
    return (struct blob){.status = any && donor_order_copy(broker, wanted.step, has_frozen)
                                       ? FRAGMENT_LATER
                                       : FRAGMENT_GONE,
                         .problem = donor_problem(broker)};
}

static struct blob find_result(const struct broker *broker, struct state_version wanted)
{
    const struct logged_result *entry = result_log_find(&broker->result_log, wanted.step);
    if (entry == NULL || entry->result.version.plan != wanted.plan)
        return (struct blob){.status = FRAGMENT_GONE};
    return (struct blob){FRAGMENT_DATA, entry->result, entry->data, entry->rows};
}

static struct blob find_object(const struct broker *broker, uint64_t number)
{
    struct span data = objects_find(broker, number);
    return (struct blob){data.buffer == NULL ? FRAGMENT_GONE : FRAGMENT_DATA, .data = data};
}

struct blob donor_find(struct broker *broker, const struct fetch *fetch)
{
    if (fetch->kind == BLOB_RESULT)
        return find_result(broker, fetch->share.save.state);
    if (fetch->kind == BLOB_OBJECT)
        return find_object(broker, fetch->object);
    if (fetch->kind == BLOB_STATE)
        return find_state(broker, fetch->share.save.state, fetch->has_frozen);
    return shares_read(broker, fetch->share, fetch->has_frozen);
}

void donor_advance(struct broker *broker)
{
    if (broker->donor.copy.shares_count > 0 && !broker_is_fenced(broker) &&
        !has_last_step(broker) &&
        broker->now_ms - broker->donor.copy.used_at_ms > COPY_LIFETIME_MS) {
        state_copy_clear(&broker->donor.copy);
        pool_free_idle(&broker->states);
    }
}

static void on_failure(struct broker *broker, const struct worker *worker, const char *problem)
{
    bool is_first = broker->donor.problem == NULL;
    xreplace(&broker->donor.problem, "%s has no memory for a copy of the state: %s", worker->name,
             problem);
    broker->donor.failed_at_ms = broker->now_ms;
    if (is_first)
        broker_add_event(broker, EVENT_WARNING, worker, "a joiner has to wait, because %s",
                         broker->donor.problem);
}

void donor_on_snapshot(struct broker *broker, struct worker *worker, const struct message *message)
{
    struct no_snapshot failure = snapshot_failure(message);
    saves_count_snapshot(worker);
    worker->session.replica.donating = false;
    broker->donor.ordered_at_ms = 0;
    if (message->data.buffer != NULL)
        donor_keep(broker, failure.id.save.state, message->data);
    else
        on_failure(broker, worker, failure.problem);
    if (broker->donor.copy.shares_count == 1 &&
        broker->donor.copy.shares[0].buffer == message->data.buffer)
        broker->donor.copy.trained_to = worker->session.replica.donated_to;
}

void donor_on_session_close(struct broker *broker, const struct worker *worker)
{
    if (worker->session.replica.donating)
        broker->donor.ordered_at_ms = 0;
}

const char *donor_problem(const struct broker *broker)
{
    return broker->now_ms < broker->donor.failed_at_ms + NO_MEMORY_PAUSE_MS ? broker->donor.problem
                                                                            : NULL;
}

#include "broker/replica/catch_up.h"

#include "broker/checkpoint/share_cache.h"
#include "broker/checkpoint/storage.h"
#include "broker/replica/copy_tasks.h"
#include "broker/replica/donor.h"
#include "broker/replica/replica.h"
#include "broker/replica/result_log.h"
#include "broker/replica/transfer_routing.h"
#include "broker/transport/hearing.h"
#include "broker/transport/link.h"
#include "broker/transport/transfer.h"
#include "broker/workers/session.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    PEER_SCAN_PAUSE_MS = 100, /* The pause after every peer has refused. */
    NO_MEMORY_PAUSE_MS = 2000,
    /* A node that lags behind the job's head for this long cannot keep up with the results. */
    RESULTS_LATE_MS = 3000,
    /* A transfer's speed is judged only after this long, and after this fraction of its bytes. */
    JUDGE_AFTER_MS = 500,
    JUDGE_AFTER_PART = 32,
    /* A distant link is slow to reach full speed, so this fraction of the log must fill too. */
    JUDGE_AFTER_LOG_PART = 4,
    /* An outrun node that is given no slots tries again after this long. */
    OUTRUN_MS = 30000,
};

void catch_up_clear(struct catch_up *catch_up)
{
    transfer_reset(&catch_up->result.transfer);
    transfer_reset(&catch_up->state.transfer);
    state_copy_clear(&catch_up->partial);
}

/* Returns how many steps the job has taken since the state that is arriving. */
static uint64_t steps_to_replay(const struct broker *broker, const struct transfer *transfer)
{
    if (transfer->blob.whole.buffer == NULL || transfer->fetch.kind != BLOB_STATE)
        return 0;
    return broker->head - min_u64(broker->head, transfer->first.version.step);
}

/* Has the waiting workers accept no state older than `step`, and the log keep the later results. */
static void want_state_from(struct broker *broker, uint64_t step)
{
    EACH (worker, broker, workers)
        if (session_awaits_state(&worker->session))
            worker->session.replica.needs_from = step;
}

static bool is_outvoted(const struct plan *plan, uint64_t peer)
{
    const struct plan_node *node = plan_find_node(plan, peer);
    for (uint32_t i = 0; node != NULL && i < node->workers_count; i++)
        if (node->workers[i].reloads)
            return true;
    return false;
}

void catch_up_on_plan(struct broker *broker)
{
    struct catch_up *catch_up = &broker->catch_up;
    struct transfer *transfer = &catch_up->state.transfer;
    catch_up->unanswered_since_ms = catch_up->outrun_until_ms = catch_up->goal = 0;
    catch_up->refused_step = 0;
    if (transfer->fetch.kind == BLOB_STATE && is_outvoted(broker->plan, transfer->peer))
        transfer_reset(transfer);
    want_state_from(broker, broker->head - steps_to_replay(broker, transfer));
}

bool catch_up_on_fragment(struct broker *broker, const struct message *message)
{
    struct catch_up *catch_up = &broker->catch_up;
    struct transfer *result = &catch_up->result.transfer;
    struct transfer *state = &catch_up->state.transfer;
    bool wanted = transfer_receive(result, message, &broker->results, broker->now_ms) ||
                  transfer_receive(state, message, &broker->states, broker->now_ms);
    if (message->fragment.ticket == state->fetch.ticket) {
        catch_up->unanswered_since_ms = 0;
        if (state->fetch.offset > 0)
            catch_up->moved_at_ms = state->moved_at_ms;
        if (state->fetch.offset > 0 || text_is_set(state->problem.text))
            catch_up->problem = state->problem;
    }
    if (result->state == TRANSFER_DONE) {
        /* The log is not trimmed here, since what a fenced node has reported of it must stay
         * true. */
        if (lineage_contains(&broker->plan->lineage, result->first.version))
            result_log_add(&broker->result_log,
                           (struct result){result->first.version, result->first.parent},
                           transfer_data(result), transfer_rows(result));
        transfer_reset(result);
        broker->catch_up.result.refusals = 0;
    }

    if (state->state == TRANSFER_DONE && state->fetch.kind == BLOB_STATE) {
        donor_keep(broker, state->first.version, transfer_data(state));
        transfer_reset(state);
    }
    return wanted;
}

static bool may_start(struct broker *broker, const struct peer_scan *scan)
{
    return scan->transfer.state == TRANSFER_IDLE && broker_is_due(broker, scan->resume_at_ms);
}

static void pause_peer_scan(struct broker *broker, struct peer_scan *scan)
{
    scan->refusals = 0;
    scan->resume_at_ms = broker->now_ms + PEER_SCAN_PAUSE_MS;
    broker_is_due(broker, scan->resume_at_ms);
}

/* Asks the next peer that may have the object. Returns false once every peer has refused. */
static bool ask_next_peer(struct broker *broker, struct peer_scan *scan, struct fetch fetch)
{
    const struct plan *plan = broker->plan;
    if (!may_start(broker, scan))
        return true;
    for (; scan->refusals < plan->nodes_count; scan->refusals++, scan->turn++) {
        const struct plan_node *node = &plan->nodes[scan->turn % plan->nodes_count];
        /* While the job stands still, even a follower may have the state. */
        bool any = fetch.kind == BLOB_RESULT || broker->head == plan->base.step;
        if (node->incarnation != broker->config.incarnation && !node->excluded &&
            (any ? node->workers_count > 0 : node->has_state)) {
            transfers_start(broker, &scan->transfer, node->incarnation, fetch);
            return true;
        }
    }
    pause_peer_scan(broker, scan);
    return false;
}

static bool lacks_next_result(const struct broker *broker, const struct session *session)
{
    return session_is_active(session) && !session->away && session->replica.holds.plan != 0 &&
           session->replica.holds.step < session->progress.state.step + RESULT_WINDOW &&
           session->replica.holds.step < broker->head &&
           result_log_find(&broker->result_log, session->replica.holds.step + 1) == NULL;
}

/* A change of plan drops the results in flight. Returns the first step whose result the arriving
 * state will need and the log lacks, or 0. */
static uint64_t find_gap(const struct broker *broker)
{
    uint64_t steps = steps_to_replay(broker, &broker->catch_up.state.transfer);
    return result_log_first_gap(&broker->result_log, broker->head - steps, broker->head);
}

static void seek_result(struct broker *broker)
{
    /* The most advanced worker goes first, since it may be the only one that can reach the base. */
    const struct session *best = NULL;
    EACH (worker, broker, workers)
        if (lacks_next_result(broker, &worker->session) &&
            (best == NULL || worker->session.replica.holds.step > best->replica.holds.step))
            best = &worker->session;
    uint64_t step = find_gap(broker);
    if (best != NULL && (step == 0 || !best->replica.needs_snapshot))
        step = best->replica.holds.step + 1;
    if (step == 0) {
        transfer_reset(&broker->catch_up.result.transfer);
        broker->catch_up.result.refusals = 0;
        return;
    }
    struct fetch fetch = {.kind = BLOB_RESULT};
    fetch.share.save.state = lineage_at(&broker->plan->lineage, step);
    if (ask_next_peer(broker, &broker->catch_up.result, fetch))
        return;
    broker->catch_up.refused_step = step;
    EACH (worker, broker, workers) {
        if (lacks_next_result(broker, &worker->session) &&
            !worker->session.replica.needs_snapshot) {
            worker->session.replica.needs_snapshot = true;
            worker->session.replica.needs_from = broker->head;
            broker_wake_now(broker);
        }
    }
}

/* Whether the share can be read from this node's own storage, which spares the network. */
static bool is_stored_here(const struct broker *broker, struct share_id id)
{
    const struct source_share *share = &broker->plan->source.shares[id.share];
    const struct storage *storage = &broker->storages[STORAGE_NODE];
    const struct stored_copy *own = storage_copy(storage, id, NULL);
    return share->holder == broker->config.incarnation || storage_can_download(broker, id) ||
           (own != NULL && storage->problem == NULL && files_equal(own->file, share->file));
}

/* Returns a reference to the share if it is in memory. Otherwise starts to read or fetch it. */
static struct span obtain_share(struct broker *broker, struct share_id id)
{
    struct peer_scan *scan = &broker->catch_up.state;
    struct transfer *transfer = &scan->transfer;
    uint64_t holder = broker->plan->source.shares[id.share].holder;
    if (is_stored_here(broker, id) || shares_in_memory(broker, id, 0).buffer != NULL)
        return span_ref(shares_read(broker, id, 0).data);
    if (copy_tasks_are_fetching(broker, id))
        return (struct span){0};
    if (transfer->fetch.kind != BLOB_SHARE || !shares_equal(transfer->fetch.share, id))
        transfer_reset(transfer);
    if (transfer->state == TRANSFER_DONE) {
        struct span share = span_ref(transfer_data(transfer));
        /* The share is cached, since this node may soon get a copy task for it. */
        shares_on_read(broker, id, share);
        transfer_reset(transfer);
        return share;
    }
    if (broker->catch_up.unanswered_since_ms == 0)
        broker->catch_up.unanswered_since_ms = broker->now_ms;
    if (scan->refusals > 0)
        pause_peer_scan(broker, scan);
    else if (holder != 0 && may_start(broker, scan))
        transfers_start(broker, transfer, holder, (struct fetch){.kind = BLOB_SHARE, .share = id});
    return (struct span){0};
}

static void load_checkpoint(struct broker *broker)
{
    const struct source *source = &broker->plan->source;
    struct state_copy *partial = &broker->catch_up.partial;
    if (!saves_equal(broker->catch_up.loading, source->id))
        state_copy_clear(partial);
    broker->catch_up.loading = source->id;
    /* All local reads start now, so that they overlap the fetches. */
    for (struct share_id id = {source->id, partial->shares_count, source->shares_count};
         id.share < id.shares; id.share++)
        if (is_stored_here(broker, id))
            shares_read(broker, id, 0);
    while (partial->shares_count < source->shares_count) {
        struct share_id id = {source->id, partial->shares_count, source->shares_count};
        struct span share = obtain_share(broker, id);
        if (share.buffer == NULL)
            return;
        partial->shares[partial->shares_count++] = share;
        broker->catch_up.moved_at_ms = broker->now_ms;
    }
    state_copy_clear(&broker->donor.copy);
    broker->donor.copy = *partial;
    broker->donor.copy.version = source->id.state;
    broker->donor.copy.used_at_ms = broker->now_ms;
    *partial = (struct state_copy){0};
    broker_wake_now(broker);
}

/* Returns the oldest step whose state would serve a waiting worker, or NEVER if none waits. */
static uint64_t wanted_from(const struct broker *broker)
{
    uint64_t from = NEVER;
    EACH (worker, broker, workers)
        if (session_awaits_state(&worker->session))
            from = min_u64(from, worker->session.replica.needs_from);
    return from;
}

/* The digest of the frozen tensors that all waiting workers have, or 0. */
static uint64_t shared_frozen(const struct broker *broker)
{
    uint64_t shared = 0;
    EACH (worker, broker, workers) {
        if (!session_awaits_state(&worker->session))
            continue;
        uint64_t own = replica_has_frozen(&worker->session);
        if (own == 0 || (shared != 0 && own != shared))
            return 0;
        shared = own;
    }
    return shared;
}

bool catch_up_is_loading(const struct broker *broker, struct save_id id)
{
    const struct plan *plan = broker->plan;
    return plan->source.shares_count > 0 && saves_equal(id, plan->source.id) &&
           broker->head == plan->base.step && !broker_is_excluded(broker) &&
           wanted_from(broker) != NEVER;
}

/* A silent link is broken rather than slow, and the job must not wait for a node behind it. */
static bool results_are_late(struct broker *broker)
{
    struct catch_up *catch_up = &broker->catch_up;
    bool connected = true;
    EACH (link, &broker->links, items)
        connected &= !link_is_in_doubt(link, broker->now_ms);
    if (broker->head >= catch_up->goal || !connected) {
        catch_up->goal = broker->last_reply->head;
        catch_up->goal_since_ms = broker->now_ms;
    }
    return broker->last_reply->head >
               broker->head + CLOSE_ENOUGH * max_u64(1, broker->plan->local.steps) &&
           broker->now_ms >= catch_up->goal_since_ms + RESULTS_LATE_MS;
}

static uint64_t steps_in_full_log(const struct broker *broker)
{
    return result_log_capacity(&broker->result_log) * max_u64(1, broker->plan->local.steps);
}

static bool can_be_replayed(const struct broker *broker, const struct transfer *transfer)
{
    uint64_t gap = find_gap(broker);
    return gap == 0 || (gap != broker->catch_up.refused_step &&
                        steps_to_replay(broker, transfer) <= steps_in_full_log(broker));
}

/* Whether the log will overflow before the state has come, if the job goes on. */
static bool is_losing_race(const struct broker *broker, const struct transfer *transfer)
{
    uint64_t steps = steps_to_replay(broker, transfer);
    uint64_t capacity = steps_in_full_log(broker);
    uint64_t received = transfer->fetch.offset;
    return broker->head > broker->plan->base.step &&
           broker->now_ms >= transfer->began_ms + JUDGE_AFTER_MS &&
           received >= transfer->blob.whole.size / JUDGE_AFTER_PART &&
           steps >= capacity / JUDGE_AFTER_LOG_PART &&
           (double)steps * (double)transfer->blob.whole.size > (double)capacity * (double)received;
}

bool catch_up_is_outrun(const struct broker *broker)
{
    return broker->now_ms < broker->catch_up.outrun_until_ms;
}

static bool has_slots(const struct broker *broker)
{
    return range_length(broker_planned_slots(broker)) > 0;
}

static void fetch_state(struct broker *broker)
{
    struct catch_up *catch_up = &broker->catch_up;
    struct transfer *transfer = &catch_up->state.transfer;
    bool is_invalid = transfer->blob.whole.buffer != NULL &&
                      !lineage_contains(&broker->plan->lineage, transfer->first.version);
    bool futile = !is_invalid && !can_be_replayed(broker, transfer);
    bool job_goes_on = !has_slots(broker) || broker->head > broker->plan->base.step;
    bool late = !has_slots(broker) && results_are_late(broker);
    if (job_goes_on && (futile || late || (!is_invalid && is_losing_race(broker, transfer)))) {
        if (!catch_up_is_outrun(broker))
            broker_wake_now(broker);
        catch_up->outrun_until_ms = broker->now_ms + OUTRUN_MS;
        error_set(&catch_up->problem, "its link is too slow to catch up while the others go on");
    }
    /* A transfer that is merely too slow goes on, since the job will wait before the log is
     * full. */
    if (is_invalid || futile || late)
        transfer_reset(transfer);
    /* A newer state is asked for, or the peer might send the same copy again. */
    if (is_invalid || futile)
        want_state_from(broker, broker->head);
    struct fetch fetch = {.kind = BLOB_STATE, .has_frozen = shared_frozen(broker)};
    fetch.share.save.state.step = wanted_from(broker);
    if (!catch_up_is_outrun(broker))
        ask_next_peer(broker, &catch_up->state, fetch);
}

static void seek_state(struct broker *broker)
{
    struct catch_up *catch_up = &broker->catch_up;
    uint64_t from = wanted_from(broker);
    if (from == NEVER)
        catch_up->problem.text[0] = '\0';
    if (from == NEVER || catch_up->moved_at_ms == 0)
        catch_up->moved_at_ms = from == NEVER ? 0 : broker->now_ms;
    if (catch_up_is_loading(broker, broker->plan->source.id)) {
        load_checkpoint(broker);
        return;
    }
    state_copy_clear(&catch_up->partial);
    if (from == NEVER || catch_up->state.transfer.fetch.kind == BLOB_SHARE)
        transfer_reset(&catch_up->state.transfer);
    if (from != NEVER && !donor_order_copy(broker, from, shared_frozen(broker)))
        fetch_state(broker);
}

/* A lack of memory only causes a pause, since this node's other workers may hold the state. */
static void on_failed_fetch(struct broker *broker, struct peer_scan *scan)
{
    if (scan->transfer.state == TRANSFER_FAILED) {
        broker->catch_up.problem = scan->transfer.problem;
        scan->resume_at_ms = broker->now_ms + NO_MEMORY_PAUSE_MS;
    } else if (scan->transfer.state == TRANSFER_REFUSED) {
        scan->turn++;
        scan->refusals++;
    } else {
        return;
    }
    transfer_reset(&scan->transfer);
}

void catch_up_advance(struct broker *broker)
{
    struct catch_up *catch_up = &broker->catch_up;
    if (broker_is_fenced(broker) || broker_is_excluded(broker) || broker->plan->base.plan == 0)
        return;
    on_failed_fetch(broker, &catch_up->result);
    on_failed_fetch(broker, &catch_up->state);
    seek_result(broker);
    seek_state(broker);
    transfers_drive(broker, &catch_up->result.transfer);
    transfers_drive(broker, &catch_up->state.transfer);
}

void catch_up_describe(const struct broker *broker, struct heartbeat *heartbeat)
{
    const struct catch_up *catch_up = &broker->catch_up;
    const struct transfer *transfer = &catch_up->state.transfer;
    if (catch_up->moved_at_ms == 0 || wanted_from(broker) == NEVER)
        return;
    struct download *download = APPEND(heartbeat, downloads);
    *download = (struct download){DOWNLOAD_STATE,
                                  transfer->peer,
                                  transfer->fetch.offset,
                                  transfer->blob.whole.size,
                                  broker->now_ms - catch_up->moved_at_ms,
                                  text_is_set(catch_up->problem.text) ? catch_up->problem.text
                                                                      : donor_problem(broker)};
    if (!catch_up_is_loading(broker, broker->plan->source.id))
        return;
    download->size = 0;
    EACH (share, &broker->plan->source, shares)
        download->size += share->file.size;
    for (uint32_t i = 0; i < catch_up->partial.shares_count; i++)
        download->received += catch_up->partial.shares[i].size;
    download->received = min_u64(download->received, download->size);
}

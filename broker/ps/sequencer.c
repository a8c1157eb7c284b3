#include "broker/ps/sequencer.h"

#include <stdlib.h>
#include <string.h>

#include "broker/checkpoint/save.h"
#include "broker/ps/rpc.h"
#include "common/proto/commit_log.h"
#include "common/util/assert.h"
#include "common/util/xalloc.h"

/* A request for a batch, a lease or a push. */
struct pending_request {
    struct request_id request;
    uint64_t batch, since;
    bool idle, leaving;
    uint32_t staged; /* How many servers have staged the push. */
};

/* Oldest first. */
struct request_list {
    struct pending_request *items;
    uint32_t items_count;
};

struct peer {
    bool ready;
    uint64_t heard;
};

struct sequencer {
    struct peer *peers; /* For each node of the plan. */
    bool open;
    struct commit_log commit_log;
    struct request_list wants, leases, pushes;
    uint64_t save_from;      /* A state of at least this step is to be saved, or NEVER. */
    uint64_t exit_save_step; /* The step of the last exit save. */
    struct request_id saver;
};

enum { MAX_REQUESTS = MAX_PENDING_BATCHES };

struct sequencer *sequencer_new(const struct plan *plan)
{
    struct sequencer *sequencer = xcalloc(1, sizeof *sequencer);
    sequencer->peers = xcalloc(plan->nodes_count, sizeof *sequencer->peers);
    for (uint32_t i = 0; i < plan->nodes_count; i++)
        sequencer->peers[i] = (struct peer){plan->nodes[i].excluded, plan->base.step};
    /* A periodic save needs no order here, since it was ordered when its step was committed. */
    bool due = plan->base.step == plan->stop_at || plan->base.step == plan->save_at;
    sequencer->save_from = due && saves_are_due(plan, plan->base.step) ? plan->base.step : NEVER;
    return sequencer;
}

void sequencer_free(struct sequencer *sequencer)
{
    if (sequencer == NULL)
        return;
    commit_log_clear(&sequencer->commit_log);
    free(sequencer->peers);
    free(sequencer->wants.items);
    free(sequencer->leases.items);
    free(sequencer->pushes.items);
    free(sequencer);
}

static struct pending_request *find_request(const struct request_list *list,
                                            struct request_id request)
{
    EACH (entry, list, items)
        if (requests_equal(entry->request, request))
            return entry;
    return NULL;
}

static void remove_request(struct request_list *list, struct request_id request)
{
    struct pending_request *entry = find_request(list, request);
    if (entry != NULL)
        memmove(entry, entry + 1,
                (size_t)(list->items + --list->items_count - entry) * sizeof *entry);
}

static void add_request(struct request_list *list, const struct rpc *rpc)
{
    if (find_request(list, rpc->request) == NULL && list->items_count < MAX_REQUESTS)
        *APPEND(list, items) =
            (struct pending_request){rpc->request, rpc->batch, rpc->since, rpc->idle, rpc->leaving};
}

static void release(struct sequencer *sequencer, struct request_id request)
{
    remove_request(&sequencer->wants, request);
    remove_request(&sequencer->leases, request);
    if (requests_equal(sequencer->saver, request))
        sequencer->saver = (struct request_id){0};
}

void sequencer_take(struct broker *broker, const struct incoming_rpc *incoming)
{
    struct sequencer *sequencer = broker->ps.sequencer;
    struct peer *peer = &sequencer->peers[incoming->peer_index];
    const struct rpc *rpc = incoming->rpc;
    peer->ready |= rpc->kind == RPC_READY;
    if (rpc->kind == RPC_WANT || rpc->kind == RPC_CLAIM)
        add_request(rpc->kind == RPC_WANT ? &sequencer->wants : &sequencer->leases, rpc);
    if (rpc->kind == RPC_EXIT_SAVE && sequencer->commit_log.state.step > sequencer->exit_save_step)
        sequencer->save_from = sequencer->exit_save_step = sequencer->commit_log.state.step;
    if (rpc->kind == RPC_SAVED && rpc->step >= sequencer->save_from)
        sequencer->save_from = NEVER;
    if (rpc->kind == RPC_RELEASE || rpc->kind == RPC_SAVED)
        release(sequencer, rpc->request);
    if (rpc->kind == RPC_STAGED || rpc->kind == RPC_HEARD)
        peer->heard = max_u64(peer->heard, rpc->step);
    if (rpc->kind != RPC_STAGED)
        return;
    add_request(&sequencer->pushes, rpc);
    struct pending_request *push = find_request(&sequencer->pushes, rpc->request);
    if (push != NULL)
        push->staged++;
}

static void open_if_ready(struct broker *broker)
{
    struct sequencer *sequencer = broker->ps.sequencer;
    const struct plan *plan = broker->plan;
    for (uint32_t i = 0; i < plan->nodes_count; i++)
        if (!sequencer->peers[i].ready)
            return;
    sequencer->open = true;
    commit_log_assign(&sequencer->commit_log, &broker->ps.server.commit_log);
    for (uint32_t i = 0; i < plan->nodes_count; i++)
        if (!plan->nodes[i].excluded)
            rpc_send(broker, i, (struct rpc){RPC_OPEN});
}

static void order_save(struct broker *broker, struct request_id request, uint64_t staleness)
{
    struct sequencer *sequencer = broker->ps.sequencer;
    sequencer->saver = request;
    rpc_send_to_servers(broker,
                        (struct rpc){RPC_PULL, request, .step = sequencer->commit_log.state.step,
                                     .staleness = staleness, .scope = SCOPE_STATE,
                                     .pending_batches = sequencer->commit_log.pending_batches});
}

static void tell_origin_unless_server(struct broker *broker, struct rpc rpc)
{
    uint32_t peer_index;
    if (rpc_find_peer_index(broker, rpc.request.origin, &peer_index) &&
        shard_stripes(&broker->plan->nodes[peer_index].shard) == 0)
        rpc_send(broker, peer_index, rpc);
}

static bool is_wanted(const struct broker *broker, uint64_t batch)
{
    const struct commit_log *commit_log = &broker->ps.sequencer->commit_log;
    return commit_log->state.step < broker->plan->stop_at && batch < broker->plan->stop_at &&
           commit_log_may_commit(commit_log, batch);
}

/* The commit point of a push. If the new state is to be saved, the pushing worker pulls all of it,
 * and not just the weights. */
static void commit_or_reject(struct broker *broker, struct pending_request push)
{
    struct sequencer *sequencer = broker->ps.sequencer;
    struct commit_log *commit_log = &sequencer->commit_log;
    struct rpc verdict = {RPC_REJECT, push.request, push.batch, commit_log->state.step,
                          .staleness = commit_log->state.step - push.since};
    if (is_wanted(broker, push.batch) && push.since <= commit_log->state.step &&
        verdict.staleness <= broker->last_reply->staleness) {
        ASSERT(!broker_is_fenced(broker) && commit_log_may_commit(commit_log, push.batch));
        commit_log_append(commit_log, (struct commit){push.request, push.batch, verdict.staleness},
                          broker->plan->number);
        verdict.kind = RPC_COMMIT;
        verdict.step++;
        verdict.scope = saves_are_due(broker->plan, verdict.step) ? SCOPE_STATE : SCOPE_CHANGES;
    }
    rpc_send_to_servers(broker, verdict);
    tell_origin_unless_server(broker, verdict);
    remove_request(&sequencer->pushes, push.request);
    remove_request(&sequencer->leases, push.request);
    if (verdict.scope == SCOPE_STATE) {
        sequencer->save_from = verdict.step;
        order_save(broker, push.request, verdict.staleness);
    }
}

/* A server that is behind needs the commits that it has missed, and a commit log keeps only so
 * many. */
static bool is_within_window(const struct broker *broker)
{
    const struct sequencer *sequencer = broker->ps.sequencer;
    for (uint32_t i = 0; i < broker->plan->nodes_count; i++)
        if (shard_stripes(&broker->plan->nodes[i].shard) != 0 &&
            sequencer->commit_log.state.step >= sequencer->peers[i].heard + COMMIT_WINDOW)
            return false;
    return true;
}

static void decide_staged_pushes(struct broker *broker)
{
    struct request_list *pushes = &broker->ps.sequencer->pushes;
    for (uint32_t i = 0; i < pushes->items_count;) {
        if (pushes->items[i].staged >= broker->ps.servers && is_within_window(broker))
            commit_or_reject(broker, pushes->items[i]);
        else
            i++;
    }
}

static bool is_leased(const struct sequencer *sequencer, uint64_t batch)
{
    EACH (lease, &sequencer->leases, items)
        if (lease->batch == batch)
            return true;
    return false;
}

/* Returns the lowest free batch, or NEVER. A worker whose push was rejected gets the same batch
 * again only if there is no other, since a slow worker might hold it back to the end. */
static uint64_t choose_batch(const struct broker *broker, uint64_t rejected)
{
    const struct sequencer *sequencer = broker->ps.sequencer;
    const struct pending_batches *pending_batches = &sequencer->commit_log.pending_batches;
    uint64_t fallback = NEVER;
    for (uint64_t i = 0;; i++) {
        uint64_t batch = i < pending_batches->batches_count
                             ? pending_batches->batches[i]
                             : pending_batches->next + i - pending_batches->batches_count;
        if (is_leased(sequencer, batch))
            continue;
        if (!is_wanted(broker, batch))
            return fallback;
        if (batch != rejected)
            return batch;
        fallback = batch;
    }
}

static bool has_other_request(const struct request_list *list, struct request_id request)
{
    EACH (entry, list, items)
        if (entry->request.origin == request.origin && entry->request.worker == request.worker)
            return true;
    return false;
}

/* A push can outlast its worker. The next one must see whether that has moved its stream on. */
static bool awaits_verdict(const struct sequencer *sequencer, struct request_id request)
{
    return has_other_request(&sequencer->leases, request) ||
           has_other_request(&sequencer->pushes, request);
}

/* With more leases than the staleness bound allows for, some pushes would be rejected. */
static void grant_leases(struct broker *broker)
{
    struct sequencer *sequencer = broker->ps.sequencer;
    for (uint32_t i = 0; i < sequencer->wants.items_count &&
                         sequencer->leases.items_count <= broker->last_reply->staleness;) {
        struct pending_request want = sequencer->wants.items[i];
        bool waits = want.idle || awaits_verdict(sequencer, want.request);
        uint64_t batch = waits ? NEVER : choose_batch(broker, want.batch);
        uint32_t peer_index;
        if (batch == NEVER || !rpc_find_peer_index(broker, want.request.origin, &peer_index)) {
            i++;
            continue;
        }
        struct rpc lease = {RPC_LEASE, want.request, batch, sequencer->commit_log.state.step};
        rpc_send(broker, peer_index, lease);
        add_request(&sequencer->leases, &lease);
        remove_request(&sequencer->wants, want.request);
    }
}

static const struct pending_request *choose_saver(const struct sequencer *sequencer)
{
    const struct request_list *wants = &sequencer->wants;
    if (sequencer->saver.ticket != 0 || wants->items_count == 0)
        return NULL;
    EACH (want, wants, items)
        if (want->leaving)
            return want;
    return sequencer->save_from == NEVER ? NULL : wants->items;
}

void sequencer_advance(struct broker *broker)
{
    struct sequencer *sequencer = broker->ps.sequencer;
    if (!sequencer->open)
        open_if_ready(broker);
    if (!sequencer->open)
        return;
    decide_staged_pushes(broker);
    const struct pending_request *saver = choose_saver(sequencer);
    if (saver != NULL) {
        order_save(broker, saver->request, 0);
        remove_request(&sequencer->wants, sequencer->saver);
    }
    grant_leases(broker);
}

#include "broker/ps/server.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/ps/rpc.h"
#include "broker/ps/shard.h"
#include "broker/transport/reassembly.h"
#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"

/* A pull that waits for a commit of which this server has yet to hear. */
struct waiting_pull {
    struct rpc pull;
    struct waiting_pull *prev, *next;
};

void staged_free(struct staged *staged)
{
    if (staged == NULL)
        return;
    for (enum push_section section = 0; section < PUSH_SECTIONS; section++)
        reassembly_clear(&staged->sections[section]);
    arena_free(staged->arena);
    free(staged);
}

static struct staged *find_staged(const struct server *server, struct request_id request)
{
    struct staged *staged;
    DL_FOREACH (server->staged, staged)
        if (requests_equal(staged->header.request, request))
            return staged;
    return NULL;
}

static void unstage(struct server *server, struct staged *staged)
{
    DL_DELETE(server->staged, staged);
    staged_free(staged);
}

static void end_wait(struct server *server, struct waiting_pull *waiting)
{
    DL_DELETE(server->pulls, waiting);
    free(waiting);
}

void server_on_fence(struct server *server)
{
    shard_forget_sending(&server->shard);
    while (server->pulls != NULL)
        end_wait(server, server->pulls);
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        reassembly_clear(&server->arriving[stripe]);
    server->ready = server->open = false;
}

void server_clear(struct server *server)
{
    server_on_fence(server);
    shard_keep_only(&server->shard, 0);
    while (server->staged != NULL)
        unstage(server, server->staged);
    commit_log_clear(&server->commit_log);
    server->assigned = 0;
}

struct server_heartbeat server_describe(const struct broker *broker)
{
    const struct server *server = &broker->ps.server;
    const struct staged *staged;
    struct server_heartbeat heartbeat = {{server->commit_log.state, server->commit_log.init_plan,
                                          .staleness = server->commit_log.staleness},
                                         shard_held(&server->shard),
                                         server->assigned,
                                         .open = server->open,
                                         .recomputed = broker->ps.recomputed};
    if (!broker_is_fenced(broker))
        return heartbeat;
    heartbeat.commit_log = server->commit_log;
    DL_FOREACH (server->staged, staged)
        if (staged->complete)
            *APPEND(&heartbeat, staged) = staged->header.request;
    return heartbeat;
}

/* Returns false if the gradient is not staged here. */
static bool apply(struct server *server, struct request_id request, uint64_t number)
{
    struct staged *staged = find_staged(server, request);
    if (staged == NULL || !staged->complete)
        return false;
    DL_DELETE(server->staged, staged);
    shard_apply(&server->shard, staged, number);
    return true;
}

static void fail(struct broker *broker)
{
    broker_fail(broker, "this node lacks what the job takes it to have of the parameters; this is "
                        "a fault in Paceline");
}

/* Applies the commits that the previous sequencer made and that never reached this server. Returns
 * false if it cannot. */
static bool catch_up_with(struct server *server, const struct commit_log *commit_log)
{
    if (server->commit_log.state.step > commit_log->state.step ||
        commit_log->state.step - server->commit_log.state.step > commit_log->latest_count)
        return false;
    for (uint64_t behind = commit_log->state.step - server->commit_log.state.step; behind > 0;
         behind--)
        if (!apply(server, commit_log->latest[commit_log->latest_count - behind].request,
                   commit_log->state.step + 1 - behind))
            return false;
    return true;
}

/* Every node derives the same donor for a stripe from the plan, so nobody has to ask. */
static const struct plan_node *donor_of(const struct plan *plan, uint32_t stripe)
{
    for (uint32_t i = 0; i < plan->nodes_count; i++) {
        const struct plan_node *node = &plan->nodes[(stripe + i) % plan->nodes_count];
        if ((node->shard.held & stripe_bit(stripe)) != 0)
            return node;
    }
    return NULL;
}

static void donate(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    uint64_t ours = 0;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        ours |= donor_of(plan, stripe) == broker->ps.self ? stripe_bit(stripe) : 0;
    EACH (node, plan, nodes) {
        uint64_t stripes = ours & shard_stripes(&node->shard) & ~node->shard.held;
        if (stripes != 0)
            shard_send_stripes(&broker->ps.server.shard, (uint32_t)(node - plan->nodes), stripes,
                               &(struct rpc){RPC_STRIPE, .scope = SCOPE_ALL});
    }
}

static void send_ready_if_complete(struct broker *broker)
{
    struct server *server = &broker->ps.server;
    if (server->ready || (server->assigned & ~shard_held(&server->shard)) != 0)
        return;
    server->ready = true;
    rpc_send(broker, broker->ps.sequencer_peer_index, (struct rpc){RPC_READY});
}

void server_on_plan(struct broker *broker)
{
    struct server *server = &broker->ps.server;
    const struct plan_shard *planned = &broker->ps.self->shard;
    const struct commit_log *commit_log = &broker->plan->servers_plan.commit_log;
    shard_keep_only(&server->shard, planned->held);
    if (shard_held(&server->shard) != planned->held ||
        (planned->held != 0 && !catch_up_with(server, commit_log))) {
        shard_keep_only(&server->shard, 0);
        fail(broker);
    }
    while (server->staged != NULL)
        unstage(server, server->staged);
    commit_log_assign(&server->commit_log, commit_log);
    server->assigned = shard_stripes(planned);
    server->told = commit_log->state.step;
    donate(broker);
    send_ready_if_complete(broker);
}

static void on_stripe(struct broker *broker, const struct incoming_rpc *incoming)
{
    struct server *server = &broker->ps.server;
    const struct striping *striping = &broker->ps.striping;
    const struct rpc *rpc = incoming->rpc;
    bool initializing = plan_initializes_servers(broker->plan);
    if (rpc->index >= STRIPES || rpc->scope != (initializing ? SCOPE_STATE : SCOPE_ALL) ||
        rpc->size != scope_size(striping, rpc->scope) ||
        (server->assigned & ~shard_held(&server->shard) & stripe_bit(rpc->index)) == 0 ||
        (initializing &&
         !pending_batches_fit(&rpc->pending_batches, server->commit_log.state.step)))
        return;
    struct reassembly *arriving = &server->arriving[rpc->index];
    if (arriving->whole.buffer == NULL)
        arriving->whole = (struct span){or_abort(buffer_new_private(striping->size)), 0, rpc->size};
    if (!rpc_reassemble(broker, arriving, &broker->ps.inbound, incoming))
        return;
    memset(span_bytes(arriving->whole) + rpc->size, 0, striping->size - rpc->size);
    server->shard.stripes[rpc->index] = arriving->whole.buffer;
    *arriving = (struct reassembly){0};
    if (initializing)
        pending_batches_assign(&server->commit_log.pending_batches, &rpc->pending_batches);
    send_ready_if_complete(broker);
}

static uint64_t section_size(const struct ps_state *ps, const struct staged *staged,
                             enum push_section section)
{
    if (staged->header.update.actions_count == 0)
        return 0;
    if (section == SECTION_ROWS)
        return staged->header.size;
    return striping_extent(&ps->striping, section == SECTION_PRIMARY ? staged->shard.primary
                                                                     : staged->shard.backup)
        .size;
}

static void send_staged_if_complete(struct broker *broker, struct staged *staged)
{
    struct server *server = &broker->ps.server;
    for (enum push_section section = 0; section < PUSH_SECTIONS; section++)
        if (staged->sections[section].received < section_size(&broker->ps, staged, section))
            return;
    staged->complete = true;
    server->told = server->commit_log.state.step;
    rpc_send(broker, broker->ps.sequencer_peer_index,
             (struct rpc){RPC_STAGED, staged->header.request, staged->header.batch, server->told,
                          staged->header.since});
}

static void on_push(struct broker *broker, const struct rpc *push)
{
    struct ps_state *ps = &broker->ps;
    struct error error;
    if (find_staged(&ps->server, push->request) != NULL ||
        push->size > ps->striping.all_rows_size || !update_fits(&push->update, &ps->spec, &error))
        return;
    struct staged *staged = xcalloc(1, sizeof *staged);
    *staged = (struct staged){*push, or_abort(arena_new()), ps->self->shard};
    if (!schema_own(&rpc_schema, &staged->header, staged->arena))
        out_of_memory();
    DL_APPEND(ps->server.staged, staged);
    send_staged_if_complete(broker, staged);
}

static void on_gradient(struct broker *broker, const struct incoming_rpc *incoming)
{
    struct ps_state *ps = &broker->ps;
    const struct rpc *rpc = incoming->rpc;
    struct staged *staged = find_staged(&ps->server, rpc->request);
    if (staged != NULL && !staged->complete && rpc->index < PUSH_SECTIONS &&
        rpc->size == section_size(ps, staged, rpc->index) &&
        rpc_reassemble(broker, &staged->sections[rpc->index], &ps->inbound, incoming))
        send_staged_if_complete(broker, staged);
}

/* A server that only keeps a backup answers too, which shows that it has the commit. */
static void answer_pull(struct broker *broker, struct rpc pull)
{
    struct server *server = &broker->ps.server;
    struct range primary = broker->ps.self->shard.primary;
    uint32_t peer_index;
    if (!rpc_find_peer_index(broker, pull.request.origin, &peer_index))
        return;
    if (pull.scope != SCOPE_CHANGES)
        shard_send_stripes(&server->shard, peer_index, stripes_in(primary),
                           &(struct rpc){RPC_STRIPE, pull.request, .scope = pull.scope});
    pull.kind = RPC_PULLED;
    pull.step = server->commit_log.state.step;
    shard_answer(&server->shard, peer_index,
                 pull.scope == SCOPE_CHANGES ? primary : (struct range){0}, &pull);
}

static void on_pull(struct broker *broker, const struct rpc *pull)
{
    struct server *server = &broker->ps.server;
    if (pull->step <= server->commit_log.state.step) {
        answer_pull(broker, *pull);
        return;
    }
    struct waiting_pull *waiting = xcalloc(1, sizeof *waiting);
    waiting->pull = (struct rpc){RPC_PULL, pull->request, .step = pull->step, .since = pull->since,
                                 .scope = pull->scope};
    DL_APPEND(server->pulls, waiting);
}

static void on_commit(struct broker *broker, const struct rpc *commit)
{
    struct server *server = &broker->ps.server;
    struct waiting_pull *waiting;
    struct waiting_pull *following;
    if (commit->step != server->commit_log.state.step + 1 ||
        !commit_log_may_commit(&server->commit_log, commit->batch) ||
        !apply(server, commit->request, commit->step)) {
        fail(broker);
        return;
    }
    commit_log_append(&server->commit_log,
                      (struct commit){commit->request, commit->batch, commit->staleness},
                      broker->plan->number);
    DL_FOREACH_SAFE (server->pulls, waiting, following) {
        if (waiting->pull.step > commit->step)
            continue;
        answer_pull(broker, waiting->pull);
        end_wait(server, waiting);
    }
    if (commit->step - server->told < COMMIT_WINDOW / 2)
        return;
    server->told = commit->step;
    rpc_send(broker, broker->ps.sequencer_peer_index,
             (struct rpc){RPC_HEARD, .step = commit->step});
}

static void on_sequencer_rpc(struct broker *broker, const struct rpc *rpc)
{
    struct server *server = &broker->ps.server;
    if (rpc->kind == RPC_OPEN) {
        server->open = true;
        shard_keep_only(&server->shard, server->assigned);
        heartbeat_soon(broker);
    }
    if (rpc->kind == RPC_COMMIT && server->assigned != 0 && server->open)
        on_commit(broker, rpc);
    struct staged *rejected = rpc->kind == RPC_REJECT ? find_staged(server, rpc->request) : NULL;
    if (rejected != NULL)
        unstage(server, rejected);
}

void server_take(struct broker *broker, const struct incoming_rpc *incoming)
{
    const struct rpc *rpc = incoming->rpc;
    if (incoming->peer_index == broker->ps.sequencer_peer_index)
        on_sequencer_rpc(broker, rpc);
    if (broker->ps.server.assigned == 0)
        return;
    if (rpc->kind == RPC_STRIPE && rpc->request.ticket == 0)
        on_stripe(broker, incoming);
    if (rpc->kind == RPC_PUSH)
        on_push(broker, rpc);
    if (rpc->kind == RPC_GRADIENT)
        on_gradient(broker, incoming);
    if (rpc->kind == RPC_PULL && broker->ps.server.ready && rpc->scope != SCOPE_ALL)
        on_pull(broker, rpc);
}

/* Async mode's packets, from one plan to the next. */
#include <string.h>

#include "broker/core.h"
#include "common/util/xalloc.h"

static void take(void *context, uint32_t peer_index, const struct packet *packet, struct span data)
{
    struct broker *broker = context;
    struct incoming_rpc incoming_rpc = {peer_index, packet->rpcs, packet->offset, data};
    if (packet->rpcs_count != 1 || broker->plan->nodes[peer_index].excluded)
        return;
    if (broker->async.sequencer != NULL)
        sequencer_take(broker, &incoming_rpc);
    server_take(broker, &incoming_rpc);
    ps_client_take(broker, &incoming_rpc);
}

static void confirm(void *context, const struct packet *header)
{
    (void)context, (void)header;
}

void rpc_on_fence(struct broker *broker)
{
    struct async *async = &broker->async;
    messenger_clear(&async->messenger);
    sequencer_free(async->sequencer);
    async->sequencer = NULL;
    server_on_fence(&async->server);
    EACH (worker, broker, workers)
        ps_client_on_fence(&worker->session.ps_client);
}

static void forget_spec(struct async *async)
{
    server_clear(&async->server);
    striping_clear(&async->striping);
    arena_free(async->arena);
    async->arena = NULL;
    async->spec_digest = 0;
}

static void adopt_spec(struct async *async, const struct spec *spec)
{
    uint64_t digest = codec_digest(&spec_schema, spec);
    if (digest == async->spec_digest)
        return;
    forget_spec(async);
    async->arena = or_abort(arena_new());
    async->spec = *spec;
    async->spec_digest = digest;
    if (!schema_own(&spec_schema, &async->spec, async->arena) ||
        !striping_init(&async->striping, &async->spec))
        out_of_memory();
}

void rpc_on_plan(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct async *async = &broker->async;
    if (!plan_has_servers(plan)) {
        forget_spec(async);
        return;
    }
    /* It keeps its stripes, in case the others lose theirs. */
    if (broker_is_excluded(broker))
        return;
    adopt_spec(async, &plan->serving.spec);
    async->messenger = (struct messenger){&broker->links, .handler = {broker, take, confirm}};
    async->lent.shared = broker->config.shared_memory;
    async->self = plan_find_node(plan, broker->config.incarnation);
    async->servers = 0;
    EACH (node, plan, nodes) {
        messenger_add_peer(&async->messenger, node->incarnation);
        async->servers += shard_stripes(&node->shard) != 0;
    }
    rpc_find_peer_index(broker, plan->serving.sequencer, &async->sequencer_peer_index);
    if (plan->serving.sequencer == broker->config.incarnation)
        async->sequencer = sequencer_new(plan);
    /* The sequencer must hear which batches are taken before it hears that we are ready. */
    EACH (worker, broker, workers)
        if (session_is_active(&worker->session))
            ps_client_advance(broker, worker);
    server_on_plan(broker);
}

void rpc_advance(struct broker *broker)
{
    struct async *async = &broker->async;
    shard_advance(broker);
    if (async->sequencer != NULL)
        sequencer_advance(broker);
    if (async_is_on(async))
        broker->wake_at_ms =
            min_u64(broker->wake_at_ms, messenger_advance(&async->messenger, broker->now_ms));
}

void rpc_clear(struct broker *broker)
{
    rpc_on_fence(broker);
    forget_spec(&broker->async);
    pool_clear(&broker->async.inbound);
    pool_clear(&broker->async.lent);
}

static struct packet enclose(struct rpc *rpc)
{
    return (struct packet){.kind = PACKET_RPC, .rpcs = rpc, .rpcs_count = 1};
}

void rpc_send(struct broker *broker, uint32_t peer_index, struct rpc rpc)
{
    messenger_send(&broker->async.messenger, peer_index, enclose(&rpc));
}

void rpc_send_payload(struct broker *broker, uint32_t peer_index, struct rpc rpc, struct span data)
{
    rpc.size = data.size;
    messenger_send_payload(&broker->async.messenger, peer_index, enclose(&rpc), data);
}

void rpc_send_to_servers(struct broker *broker, struct rpc rpc)
{
    EACH (node, broker->plan, nodes)
        if (shard_stripes(&node->shard) != 0)
            rpc_send(broker, (uint32_t)(node - broker->plan->nodes), rpc);
}

bool rpc_find_peer_index(const struct broker *broker, uint64_t incarnation, uint32_t *peer_index)
{
    const struct plan_node *node = plan_find_node(broker->plan, incarnation);
    *peer_index = node == NULL ? 0 : (uint32_t)(node - broker->plan->nodes);
    return node != NULL;
}

bool reassembly_add(struct broker *broker, struct reassembly *reassembly, struct pool *pool,
                    const struct incoming_rpc *incoming_rpc)
{
    uint64_t size = incoming_rpc->rpc->size;
    struct span fragment = incoming_rpc->data;
    struct error error;
    if (incoming_rpc->offset != reassembly->received ||
        fragment.size > size - reassembly->received ||
        (reassembly->whole.buffer != NULL &&
         (reassembly->whole.size != size || fragment.size == 0)))
        return false;
    if (size == 0)
        return true;
    if (fragment.size == size && reassembly->whole.buffer == NULL && !pool->shared) {
        *reassembly = (struct reassembly){span_ref(fragment), size};
        return true;
    }
    if (reassembly->whole.buffer == NULL && !pool_take(pool, size, &reassembly->whole, &error)) {
        broker_fail(broker, error.text);
        return false;
    }
    if (fragment.size > 0)
        memcpy(span_bytes(reassembly->whole) + reassembly->received, span_bytes(fragment),
               fragment.size);
    reassembly->received += fragment.size;
    return reassembly->received == size;
}

void reassembly_clear(struct reassembly *reassembly)
{
    span_drop(&reassembly->whole);
    reassembly->received = 0;
}

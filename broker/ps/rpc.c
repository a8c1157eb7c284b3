#include "broker/ps/rpc.h"

#include <string.h>

#include "broker/ps/client.h"
#include "broker/ps/sequencer.h"
#include "broker/ps/server.h"
#include "broker/ps/shard.h"
#include "broker/transport/messenger.h"
#include "broker/transport/reassembly.h"
#include "broker/workers/session.h"
#include "common/util/xalloc.h"

static void on_packet(void *context, uint32_t peer_index, const struct packet *packet,
                      struct span data)
{
    struct broker *broker = context;
    struct incoming_rpc incoming = {peer_index, packet->rpcs, packet->offset, data};
    if (packet->rpcs_count != 1 || broker->plan->nodes[peer_index].excluded)
        return;
    if (broker->ps.sequencer != NULL)
        sequencer_take(broker, &incoming);
    server_take(broker, &incoming);
    ps_client_take(broker, &incoming);
}

static void confirm(void *context, const struct packet *header)
{
    (void)context, (void)header;
}

void rpc_on_fence(struct broker *broker)
{
    struct ps_state *ps = &broker->ps;
    messenger_clear(&ps->messenger);
    sequencer_free(ps->sequencer);
    ps->sequencer = NULL;
    server_on_fence(&ps->server);
    EACH (worker, broker, workers)
        ps_client_on_fence(&worker->session.ps_client);
}

static void forget_spec(struct ps_state *ps)
{
    server_clear(&ps->server);
    striping_clear(&ps->striping);
    arena_free(ps->arena);
    ps->arena = NULL;
    ps->spec_digest = 0;
}

static void adopt_spec(struct ps_state *ps, const struct spec *spec)
{
    uint64_t digest = codec_digest(&spec_schema, spec);
    if (digest == ps->spec_digest)
        return;
    forget_spec(ps);
    ps->arena = or_abort(arena_new());
    ps->spec = *spec;
    ps->spec_digest = digest;
    if (!schema_own(&spec_schema, &ps->spec, ps->arena) || !striping_init(&ps->striping, &ps->spec))
        out_of_memory();
}

void rpc_on_plan(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    struct ps_state *ps = &broker->ps;
    if (!plan_has_servers(plan)) {
        forget_spec(ps);
        return;
    }
    /* An excluded server keeps its stripes, in case the others lose theirs. */
    if (broker_is_excluded(broker))
        return;
    adopt_spec(ps, &plan->servers_plan.spec);
    messenger_init(&ps->messenger, &broker->links, (struct packet_address){.of_group = false},
                   (struct handler){broker, on_packet, confirm});
    ps->lent.shared = broker->config.shared_memory;
    ps->self = plan_find_node(plan, broker->config.incarnation);
    ps->servers = 0;
    EACH (node, plan, nodes) {
        messenger_add_peer(&ps->messenger, node->incarnation);
        ps->servers += shard_stripes(&node->shard) != 0;
    }
    rpc_find_peer_index(broker, plan->servers_plan.sequencer, &ps->sequencer_peer_index);
    if (plan->servers_plan.sequencer == broker->config.incarnation)
        ps->sequencer = sequencer_new(plan);
    /* The sequencer must hear which batches are leased before it hears that this node is ready. */
    EACH (worker, broker, workers)
        if (session_is_active(&worker->session))
            ps_client_advance(broker, worker);
    server_on_plan(broker);
}

void rpc_advance(struct broker *broker)
{
    struct ps_state *ps = &broker->ps;
    shard_advance(broker);
    if (ps->sequencer != NULL)
        sequencer_advance(broker);
    if (ps_is_on(ps))
        broker_wake_at(broker, messenger_advance(&ps->messenger, broker->now_ms));
}

void rpc_clear(struct broker *broker)
{
    rpc_on_fence(broker);
    forget_spec(&broker->ps);
    pool_clear(&broker->ps.inbound);
    pool_clear(&broker->ps.lent);
}

static struct packet packet_of(struct rpc *rpc)
{
    return (struct packet){.kind = PACKET_RPC, .rpcs = rpc, .rpcs_count = 1};
}

void rpc_send(struct broker *broker, uint32_t peer_index, struct rpc rpc)
{
    messenger_send(&broker->ps.messenger, peer_index, packet_of(&rpc));
}

void rpc_send_payload(struct broker *broker, uint32_t peer_index, struct rpc rpc, struct span data)
{
    rpc.size = data.size;
    messenger_send_payload(&broker->ps.messenger, peer_index, packet_of(&rpc), data);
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

void rpc_receive(struct broker *broker, const struct message *message)
{
    messenger_receive(&broker->ps.messenger, message, broker->now_ms);
}

bool rpc_reassemble(struct broker *broker, struct reassembly *reassembly, struct pool *pool,
                    const struct incoming_rpc *incoming)
{
    struct error error;
    enum reassembly_status status = reassembly_append(reassembly, pool, incoming->rpc->size,
                                                      incoming->offset, incoming->data, &error);
    if (status == REASSEMBLY_NO_MEMORY)
        broker_fail(broker, error.text);
    return status == REASSEMBLY_COMPLETE;
}

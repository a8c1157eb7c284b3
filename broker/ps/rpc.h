/* rpc.h: async mode's one-way RPCs between clients, servers and the sequencer, over a messenger. It
 * also sets those roles up for each plan. A fence drops every RPC in flight. A peer index is a
 * node's index in the plan. */
#ifndef PACE_BROKER_PS_RPC_H
#define PACE_BROKER_PS_RPC_H

#include "broker/context.h"

/* Whether RPCs can be sent: the plan has servers, and this node is neither fenced nor excluded. */
static inline bool ps_is_on(const struct ps_state *ps)
{
    return ps->messenger.queues_count > 0;
}

void rpc_on_fence(struct broker *broker);
void rpc_on_plan(struct broker *broker);
void rpc_advance(struct broker *broker);
void rpc_clear(struct broker *broker);
void rpc_send(struct broker *broker, uint32_t peer_index, struct rpc rpc);
void rpc_send_payload(struct broker *broker, uint32_t peer_index, struct rpc rpc, struct span data);
void rpc_send_to_servers(struct broker *broker, struct rpc rpc);

/* Returns false if the node is not in the plan. */
bool rpc_find_peer_index(const struct broker *broker, uint64_t incarnation, uint32_t *peer_index);

void rpc_receive(struct broker *broker, const struct message *message);

/* Takes the next fragment of a payload whose size the caller has checked. Returns true if it was
 * the last. */
bool rpc_reassemble(struct broker *broker, struct reassembly *reassembly, struct pool *pool,
                    const struct incoming_rpc *incoming);

#endif

/* state.h: a broker's three parts in async mode.
 *
 *   - Its *agents* lease batches, push gradients and pull weights, each for one of its workers.
 *   - As a *server* it stages gradients, and applies them to its shard as they are committed.
 *   - As the *sequencer* it lends batches out, and commits those that every server has staged.
 *
 * They send each other errands, on one node as between two. No rpc outlives its plan. */
#ifndef PACE_BROKER_PS_STATE_H
#define PACE_BROKER_PS_STATE_H

#include "broker/transport/messenger.h"
#include "common/mem/pool.h"

struct broker;
struct worker;

/* A payload, as it arrives. */
struct reassembly {
    struct span whole; /* Holds a reference. */
    uint64_t received;
};

/* A push on a server. */
struct staged {
    struct rpc header;
    struct arena *arena;
    struct plan_shard shard;
    struct reassembly sections[PUSH_SECTIONS];
    bool complete;
    struct staged *prev, *next;
};

struct shard_task;

/* Its stripes are copied before a change if anything else refers to them. */
struct shard {
    struct buffer *stripes[STRIPES];
    struct shard_task *tasks;
};

struct waiting_pull;

struct server {
    struct commit_log commit_log;
    struct shard shard;
    uint64_t assigned, told; /* The last step of which the sequencer knows that we have heard. */
    struct staged *staged;
    struct waiting_pull *pulls;
    struct reassembly arriving[STRIPES];
    bool ready, open;
};

struct sequencer;

struct async {
    struct arena *arena; /* For the spec. */
    struct spec spec;
    uint64_t spec_digest;
    struct striping striping;
    struct messenger
        messenger; /* Of world 0. Its boxes are the plan's nodes, or none while frozen. */
    struct pool inbound, lent;
    const struct plan_node *self;
    uint32_t sequencer_peer_index, servers;
    struct server server;
    struct sequencer *sequencer; /* NULL on other nodes. */
    uint64_t tickets, recomputed;
};

/* The weights that a worker has, once it has obeyed what it has been sent. Some shards may be at a
 * later state than others. The era is 0 for none. */
struct replica {
    uint32_t init_plan;
    uint64_t oldest;
    struct state_version newest;
};

struct pull_answer {
    struct reassembly changes;
    bool complete;
};

/* Zeroed when none is under way. */
struct pull {
    uint64_t ticket;
    enum pull_scope scope;
    struct span stripes;         /* Holds a reference. */
    uint64_t stripes_received;   /* Bytes. */
    struct pull_answer *answers; /* For each node of the plan. */
    uint32_t answers_count, complete;
    uint64_t oldest, newest, staleness;
    struct pending_batches pending_batches;
};

enum ps_client_phase {
    PS_CLIENT_IDLE,
    PS_CLIENT_WANTING,
    PS_CLIENT_WORKING, /* The worker has a batch. */
    PS_CLIENT_PUSHING,
};

struct ps_client {
    enum ps_client_phase phase;
    uint64_t serial; /* Of the worker's request. */
    bool idle;
    bool leaving; /* The worker has left the loop, and waits for a state to save. */
    uint64_t ticket;
    bool asked;   /* Under this plan, the others know of the ticket. */
    bool granted; /* The answer is a yes, and only waits for the pull. */
    bool overdue; /* Its batch is on offer to others. */
    uint64_t batch, staleness;
    uint64_t rejected; /* One more than its last batch, if that was not committed. */
    uint64_t since_ms;
    struct message *push;
    struct replica replica;
    struct pull pull;
    struct {
        struct request_id request; /* No ticket unless the worker has yet to give its snapshot. */
        uint64_t step, since_ms;
        bool overdue, leaving;
    } save;
    uint32_t initializing; /* The plan under which it has been asked for the base. */
};

static inline bool async_is_on(const struct async *async)
{
    return async->messenger.queues_count > 0;
}

/* rpc.c: following plans, and carrying errands. */
void rpc_on_fence(struct broker *broker);
void rpc_on_plan(struct broker *broker);
void rpc_advance(struct broker *broker);
void rpc_clear(struct broker *broker);
void rpc_send(struct broker *broker, uint32_t peer_index, struct rpc rpc);
void rpc_send_payload(struct broker *broker, uint32_t peer_index, struct rpc rpc, struct span data);
void rpc_send_to_servers(struct broker *broker, struct rpc rpc);

/* False unless the node is in the plan. */
bool rpc_find_peer_index(const struct broker *broker, uint64_t incarnation, uint32_t *peer_index);

struct incoming_rpc {
    uint32_t peer_index;
    const struct rpc *rpc;
    uint64_t offset;
    struct span data;
};

/* Takes the next fragment of a payload, whose size has been checked. Returns whether it was the
 * last. One that is not in fragments is copied only for a shared pool. */
bool reassembly_add(struct broker *broker, struct reassembly *reassembly, struct pool *pool,
                    const struct incoming_rpc *incoming_rpc);
void reassembly_clear(struct reassembly *reassembly);

/* server.c */
void server_on_fence(struct server *server);
void server_on_plan(struct broker *broker);
void server_take(struct broker *broker, const struct incoming_rpc *incoming_rpc);
void server_clear(struct server *server);
void staged_free(struct staged *staged);

/* The caller frees its `staged`. */
struct server_heartbeat server_describe(const struct broker *broker);

/* shard.c: the work on the stripes, which is done in the order given, a little in each turn. */
uint64_t shard_held(const struct shard *shard);
void shard_keep_only(struct shard *shard, uint64_t stripes);
void shard_apply(struct shard *shard, struct staged *staged, uint64_t number); /* Takes it. */
void shard_send_stripes(struct shard *shard, uint32_t peer_index, uint64_t stripes,
                        const struct rpc *header);
void shard_answer(struct shard *shard, uint32_t peer_index, struct range stripes,
                  const struct rpc *answer);
void shard_forget_sending(struct shard *shard);
void shard_advance(struct broker *broker);

/* sequencer.c */
struct sequencer *sequencer_new(const struct plan *plan);
void sequencer_free(struct sequencer *sequencer); /* Accepts NULL. */
void sequencer_take(struct broker *broker, const struct incoming_rpc *incoming_rpc);
void sequencer_advance(struct broker *broker);

/* client.c. A message that is not a possible one gives false. */
bool ps_client_ask_for_save(struct broker *broker,
                            const struct worker *worker); /* False if it cannot. */
bool ps_client_on_message(struct broker *broker, struct worker *worker, struct message *message);
void ps_client_begin_leaving(struct broker *broker, struct worker *worker);
void ps_client_end_leaving(struct broker *broker, struct worker *worker);
void ps_client_take(struct broker *broker, const struct incoming_rpc *incoming_rpc);
void ps_client_on_fence(struct ps_client *ps_client);
void ps_client_abandon(struct broker *broker, struct worker *worker); /* It has left, or died. */
void ps_client_advance(struct broker *broker, struct worker *worker);
bool ps_client_awaits_worker(
    const struct ps_client *ps_client); /* Whether the next move is the worker's. */

/* pull.c: collecting the servers' answers for a worker. */
void pull_begin(struct broker *broker, struct worker *worker, uint64_t least_step);
void pull_take(struct broker *broker, struct pull *pull, const struct incoming_rpc *incoming_rpc);
bool pull_is_complete(const struct broker *broker, const struct pull *pull);

/* Gives it to the worker. With a save, as the order to make that. */
void pull_hand_over(struct broker *broker, struct worker *worker, struct share_id save);
void pull_clear(struct pull *pull);

#endif

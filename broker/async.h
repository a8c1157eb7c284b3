/* async.h: a broker's three parts in async mode.
 *
 *   - Its *agents* lease batches, push gradients and pull weights, each for one of its workers.
 *   - As a *server* it stages gradients, and applies them to its shard as they are committed.
 *   - As the *sequencer* it lends batches out, and commits those that every server has staged.
 *
 * They send each other errands, on one node as between two. No errand outlives its plan. */
#ifndef PACE_BROKER_ASYNC_H
#define PACE_BROKER_ASYNC_H

#include "broker/post.h"
#include "common/pool.h"

struct broker;
struct worker;

/* A parcel, as it arrives. */
struct assembly {
    struct span whole; /* Holds a reference. */
    uint64_t received;
};

/* A push on a server. */
struct staged {
    struct errand header;
    struct arena *arena;
    struct plan_shard shard;
    struct assembly lanes[GRADIENT_LANES];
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
    struct book book;
    struct shard shard;
    uint64_t assigned, told; /* The last step of which the sequencer knows that we have heard. */
    struct staged *staged;
    struct waiting_pull *pulls;
    struct assembly arriving[STRIPES];
    bool ready, open;
};

struct sequencer;

struct async {
    struct arena *arena; /* For the spec. */
    struct spec spec;
    uint64_t spec_digest;
    struct striping striping;
    struct post post; /* Of world 0. Its boxes are the plan's nodes, or none while frozen. */
    struct pool inbound, lent;
    const struct plan_node *self;
    uint32_t sequencer_box, servers;
    struct server server;
    struct sequencer *sequencer; /* NULL on other nodes. */
    uint64_t tickets, recomputed;
};

/* The weights that a worker has, once it has obeyed what it has been sent. Some shards may be at a
 * later state than others. The era is 0 for none. */
struct replica {
    uint32_t era;
    uint64_t oldest;
    struct state_name newest;
};

struct pull_answer {
    struct assembly changes;
    bool complete;
};

/* Zeroed when none is under way. */
struct pull {
    uint64_t ticket;
    enum depth depth;
    struct span stripes;         /* Holds a reference. */
    uint64_t stripes_received;   /* Bytes. */
    struct pull_answer *answers; /* For each node of the plan. */
    uint32_t answers_count, complete;
    uint64_t oldest, newest, age;
    struct arrears arrears;
};

enum agent_phase {
    AGENT_IDLE,
    AGENT_WANTING,
    AGENT_WORKING, /* The worker has a batch. */
    AGENT_PUSHING,
};

struct agent {
    enum agent_phase phase;
    uint64_t serial; /* Of the worker's request. */
    bool idle;
    bool leaving; /* The worker has left the loop, and waits for a state to save. */
    uint64_t ticket;
    bool asked;   /* Under this plan, the others know of the ticket. */
    bool granted; /* The answer is a yes, and only waits for the pull. */
    bool overdue; /* Its batch is on offer to others. */
    uint64_t batch, age;
    uint64_t rejected; /* One more than its last batch, if that was not committed. */
    uint64_t since_ms;
    struct message *push;
    struct replica replica;
    struct pull pull;
    struct {
        struct attempt attempt; /* No ticket unless the worker has yet to give its snapshot. */
        uint64_t step, since_ms;
        bool overdue, leaving;
    } save;
    uint32_t founding; /* The plan under which it has been asked for the base. */
};

static inline bool async_is_on(const struct async *async)
{
    return async->post.boxes_count > 0;
}

/* errands.c: following plans, and carrying errands. */
void errands_on_freeze(struct broker *broker);
void errands_on_plan(struct broker *broker);
void errands_advance(struct broker *broker);
void errands_clear(struct broker *broker);
void errands_send(struct broker *broker, uint32_t box, struct errand errand);
void errands_ship(struct broker *broker, uint32_t box, struct errand errand, struct span data);
void errands_send_to_servers(struct broker *broker, struct errand errand);

/* False unless the node is in the plan. */
bool errands_find_box(const struct broker *broker, uint64_t incarnation, uint32_t *box);

struct delivery {
    uint32_t box;
    const struct errand *errand;
    uint64_t offset;
    struct span data;
};

/* Takes the next piece of a parcel, whose size has been checked. Returns whether it was the last.
 * One that is not in pieces is copied only for a shared pool. */
bool assembly_add(struct broker *broker, struct assembly *assembly, struct pool *pool,
                  const struct delivery *delivery);
void assembly_clear(struct assembly *assembly);

/* server.c */
void server_on_freeze(struct server *server);
void server_on_plan(struct broker *broker);
void server_take(struct broker *broker, const struct delivery *delivery);
void server_clear(struct server *server);
void staged_free(struct staged *staged);

/* The caller frees its `staged`. */
struct server_report server_describe(const struct broker *broker);

/* shard.c: the work on the stripes, which is done in the order given, a little in each turn. */
uint64_t shard_held(const struct shard *shard);
void shard_keep_only(struct shard *shard, uint64_t stripes);
void shard_apply(struct shard *shard, struct staged *staged, uint64_t number); /* Takes it. */
void shard_ship(struct shard *shard, uint32_t box, uint64_t stripes, const struct errand *label);
void shard_answer(struct shard *shard, uint32_t box, struct cover stripes,
                  const struct errand *answer);
void shard_forget_sending(struct shard *shard);
void shard_advance(struct broker *broker);

/* sequencer.c */
struct sequencer *sequencer_new(const struct plan *plan);
void sequencer_free(struct sequencer *sequencer); /* Accepts NULL. */
void sequencer_take(struct broker *broker, const struct delivery *delivery);
void sequencer_advance(struct broker *broker);

/* agent.c. A message that is not a possible one gives false. */
bool agent_ask_for_save(struct broker *broker,
                        const struct worker *worker); /* False if it cannot. */
bool agent_on_message(struct broker *broker, struct worker *worker, struct message *message);
void agent_begin_leaving(struct broker *broker, struct worker *worker);
void agent_end_leaving(struct broker *broker, struct worker *worker);
void agent_take(struct broker *broker, const struct delivery *delivery);
void agent_on_freeze(struct agent *agent);
void agent_stand_down(struct broker *broker, struct worker *worker); /* It has left, or died. */
void agent_advance(struct broker *broker, struct worker *worker);
bool agent_owes(const struct agent *agent); /* Whether the next move is the worker's. */

/* pulls.c: collecting the servers' answers for a worker. */
void pull_begin(struct broker *broker, struct worker *worker, uint64_t least_step);
void pull_take(struct broker *broker, struct pull *pull, const struct delivery *delivery);
bool pull_is_complete(const struct broker *broker, const struct pull *pull);

/* Gives it to the worker. With a save, as the order to make that. */
void pull_hand_over(struct broker *broker, struct worker *worker, struct share_id save);
void pull_clear(struct pull *pull);

#endif

/* state.h: what a broker keeps in async mode; see mode.h. */
#ifndef PACE_BROKER_PS_STATE_H
#define PACE_BROKER_PS_STATE_H

#include "broker/transport/messenger.h"
#include "broker/transport/reassembly.h"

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

struct ps_state {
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
struct weights_version {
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
    struct reassembly stripes;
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
    bool was_rejected;       /* Its last push was not committed, */
    uint64_t rejected_batch; /* and had this batch. */
    uint64_t since_ms;
    struct message *push;
    struct weights_version weights;
    uint64_t pace_ms; /* How long its batches have lately taken. */
    /* The worker is loading a whole state, as the init source or at the job's end. */
    bool loads_state;
    uint32_t initialized_under; /* The last plan whose base it has been asked for. */
    struct pull pull;
    struct {
        struct request_id request; /* No ticket unless the worker has yet to give its snapshot. */
        uint64_t step, since_ms;
        bool overdue, leaving;
    } save;
    uint32_t initializing; /* The plan under which it has been asked for the base. */
};

struct incoming_rpc {
    uint32_t peer_index;
    const struct rpc *rpc;
    uint64_t offset;
    struct span data;
};

#endif

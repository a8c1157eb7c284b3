/* state.h: what a broker keeps in async mode; see mode.h. */
#ifndef PACE_BROKER_PS_STATE_H
#define PACE_BROKER_PS_STATE_H

#include "broker/transport/messenger.h"
#include "broker/transport/reassembly.h"

/* A push that a server holds until the sequencer commits or rejects it. */
struct staged {
    struct rpc header;
    struct arena *arena;
    struct plan_shard shard;
    struct reassembly sections[PUSH_SECTIONS];
    bool complete;
    struct staged *prev, *next;
};

struct shard_task;

/* A server's stripes, which are copied on write while anything else refers to them. */
struct shard {
    struct buffer *stripes[STRIPES];
    struct shard_task *tasks;
};

struct waiting_pull;

struct server {
    struct commit_log commit_log;
    struct shard shard;
    /* `assigned` is a bit set of stripes. `told` is the last commit that we have acknowledged to
     * the sequencer. */
    uint64_t assigned, told;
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
    /* Its peers are the plan's nodes. It has none while the broker is fenced. */
    struct messenger messenger;
    struct pool inbound, lent;
    const struct plan_node *self;
    uint32_t sequencer_peer_index, servers;
    struct server server;
    struct sequencer *sequencer; /* NULL on other nodes. */
    uint64_t tickets, recomputed;
};

/* The weights that a worker has, once it has obeyed what it has been sent. Some shards may be at a
 * later commit than others. `init_plan` is 0 if it has none. */
struct weights_version {
    uint32_t init_plan;
    uint64_t oldest;
    struct state_version newest;
};

struct pull_answer {
    struct reassembly changes;
    bool complete;
};

/* A client's pull. Zeroed when none is under way. */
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
    uint64_t serial;       /* Of the worker's request. */
    bool missed_verdict;   /* Its weights may lack its own last push. */
    bool idle, beyond_end; /* As in struct want. */
    bool leaving;          /* The worker has left the loop, and waits for a state to save. */
    uint64_t ticket;
    bool asked;   /* The request has been sent under this plan. */
    bool granted; /* The lease or commit has been granted, and only the pull is awaited. */
    bool overdue; /* Its lease has been released, so others may take the batch. */
    uint64_t batch, staleness;
    bool was_rejected;       /* Its last push was rejected. */
    uint64_t rejected_batch; /* The batch of that push. */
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
    /* The plan whose base it has been asked for and has yet to give, or 0. */
    uint32_t initializing;
};

struct incoming_rpc {
    uint32_t peer_index;
    const struct rpc *rpc;
    uint64_t offset;
    struct span data;
};

#endif

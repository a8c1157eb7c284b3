/* ps.h: the parameter-server protocol of async mode.
 *
 * Workers push gradients to the servers, which stage them. One server, the sequencer, orders the
 * commits. A *batch* is what a worker sees as one step. Batches are committed in any order, and a
 * state's `step` counts the commits. */
#ifndef PACE_COMMON_PROTO_PS_H
#define PACE_COMMON_PROTO_PS_H

#include "common/proto/checkpoint.h"
#include "common/tensor/optimizer.h"
#include "common/tensor/stripes.h"

enum {
    /* The sequencer is never more commits than this ahead of a server. */
    COMMIT_WINDOW = 64,
    MAX_PENDING_BATCHES = 65536,
    /* For a staleness of 0, and up to 1, 2, 4 and so on. */
    STALENESS_BUCKETS = 32,
};

/* The batches that are not committed: these, in rising order, and all from `next` on. */
struct pending_batches {
    uint64_t next;
    uint64_t *batches;
    uint32_t batches_count;
};

/* Whether untrusted pending batches are possible after that many commits. */
bool pending_batches_fit(const struct pending_batches *pending_batches, uint64_t commits);
bool pending_batches_include(const struct pending_batches *pending_batches, uint64_t batch);

/* One request of one worker. Its broker, the origin, gives each a higher ticket. */
struct request_id {
    uint64_t origin, ticket;
    uint32_t worker;
};

static inline bool requests_equal(struct request_id a, struct request_id b)
{
    return a.origin == b.origin && a.ticket == b.ticket;
}

struct commit {
    struct request_id request;
    uint64_t batch;
    uint64_t staleness; /* How many earlier commits the worker's weights lacked. */
};

/* The staleness of all commits since the servers were last initialized. */
struct staleness_stats {
    uint64_t total, most;
    uint64_t *counts; /* By bucket. */
    uint32_t counts_count;
};

/* What has been committed. Every server keeps one; see common/proto/commit_log.h. */
struct commit_log {
    struct state_version state;
    uint32_t init_plan; /* The plan under which a worker last gave the servers a whole state. */
    struct pending_batches pending_batches;
    struct commit *latest; /* Up to COMMIT_WINDOW, oldest first. */
    uint32_t latest_count;
    struct commit *last_commits; /* Each worker's last commit. */
    uint32_t last_commits_count;
    struct staleness_stats staleness;
};

/* A server's part of a heartbeat. Until the broker is fenced, only the staleness list is filled. */
struct server_heartbeat {
    struct commit_log commit_log;
    uint64_t held;     /* The stripes that it has, at the commit log's state. */
    uint64_t assigned; /* The stripes for which it has the staged gradients. */
    struct request_id *staged;
    uint32_t staged_count;
    bool open;           /* Every server of its plan has its stripes. */
    uint64_t recomputed; /* Its own workers' pushes that were not committed. */
};

/* Async mode's part of a plan. Without a sequencer there are no servers. */
struct servers_plan {
    uint64_t sequencer;
    struct spec spec;
    struct commit_log commit_log;
};

/* The stripes that a plan assigns to a node. */
struct plan_shard {
    struct range primary, backup;
    uint64_t held; /* The stripes that it can bring to the base. It drops the others. */
};

static inline uint64_t shard_stripes(const struct plan_shard *shard)
{
    return stripes_in(shard->primary) | stripes_in(shard->backup);
}

/* How much a pull brings. */
enum pull_scope {
    SCOPE_CHANGES, /* The dense values, and the rows that have changed `since` a state. */
    SCOPE_VALUES,
    SCOPE_STATE, /* The values and the optimizer's state, for a save. */
    SCOPE_ALL,   /* Everything, for another server. */
};

/* How many bytes of one stripe a pull of that scope brings. */
uint64_t scope_size(const struct striping *striping, enum pull_scope scope);

enum push_section { SECTION_PRIMARY, SECTION_BACKUP, SECTION_ROWS, PUSH_SECTIONS };

/* An RPC with a `size` has a payload. Nearly all name a `request`. */
enum rpc_kind {
    /* To the sequencer. */
    RPC_READY,
    /* Asks for any batch but `batch`. If `idle`, only for a save, and if `leaving`, for one now. */
    RPC_WANT,
    RPC_CLAIM,     /* The worker has had `batch` since an earlier plan. */
    RPC_RELEASE,   /* Others should have its batch, or its save. */
    RPC_STAGED,    /* For `batch`, on weights `since` a state. The server has heard of `step`. */
    RPC_HEARD,     /* Only that the server has heard of `step`. */
    RPC_SAVED,     /* The state at `step` has been saved. */
    RPC_EXIT_SAVE, /* A node is leaving without the coordinator, so the state is to be saved. */
                   /* From the sequencer. */
    RPC_OPEN,
    RPC_LEASE,  /* `batch`, after `step` commits. */
    RPC_COMMIT, /* To servers and the origin: `batch`, `staleness`, and the `step` that it makes. */
    RPC_REJECT, /* To servers and the origin. */
    /* To servers. The sequencer pulls for a save, and the answers repeat `staleness` and
       `pending_batches`. */
    RPC_PUSH,     /* `batch`, `since`, `update`, and the `size` of the rows. */
    RPC_GRADIENT, /* The section `index`. */
    RPC_PULL,     /* Asks for this `scope` of a state of at least `step`. */
    /* From servers. The init source sends stripes too, with `pending_batches`. */
    RPC_STRIPE, /* The stripe at `index`, to this `scope`. */
    /* Ends the answer to a pull, which is of the state `step`. Its payload is any changes. */
    RPC_PULLED,
};

/* Between brokers, inside a packet; see broker/transport/messenger.h. */
struct rpc {
    enum rpc_kind kind;
    struct request_id request;
    uint64_t batch, step, since, staleness, size;
    uint32_t index;
    enum pull_scope scope;
    bool idle, leaving;
    struct pending_batches pending_batches;
    struct update update;
};

/* A worker's request for a batch. Its broker's answer repeats the serial number. */
struct want {
    uint64_t serial;
    bool idle;       /* It takes no batch, but can save. */
    bool beyond_end; /* Its last batch would have followed the end of a sharded stream. */
};

/* Comes with the dense gradients and the rows, unless the update is empty. */
struct push {
    uint64_t serial;
    struct update update;
    double loss, lr;
    uint64_t epoch; /* As in struct progress. */
};

struct step_lease {
    uint64_t serial, batch;
    struct passes passes;
};

struct push_verdict {
    uint64_t serial;
    bool counted;
    uint64_t staleness;
};

/* Comes with every stripe to SCOPE_VALUES if it is `whole`, and else with these stripes' changes.
 */
struct pulled {
    bool whole;
    struct range stripes;
};

/* Comes with every stripe to SCOPE_STATE. In a GATHERED they are to be saved. In an INIT_STATE they
 * are for the servers, and `id` is that of the ASK_INIT_STATE. */
struct whole_state {
    struct share_id id;
    struct pending_batches pending_batches;
};

extern const struct schema commit_log_schema, server_heartbeat_schema, servers_plan_schema,
    plan_shard_schema, rpc_schema, want_schema, push_schema, step_lease_schema, push_verdict_schema,
    pulled_schema, whole_state_schema;

#endif

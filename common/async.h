/* async.h: what workers, brokers and the coordinator say in async mode.
 *
 * A *batch* is what a worker sees as one step. Batches are committed in any order, and a state's
 * `step` counts the commits. */
#ifndef PACE_ASYNC_H
#define PACE_ASYNC_H

#include "common/optimizer.h"
#include "common/saves.h"
#include "common/stripes.h"

enum {
    /* The sequencer is never more commits than this ahead of a server. */
    COMMIT_WINDOW = 64,
    MAX_ARREARS = 65536,
    /* For a staleness of 0, and up to 1, 2, 4 and so on. */
    AGE_BUCKETS = 32,
};

/* The batches that are not committed: these, in rising order, and all from `next` on. */
struct arrears {
    uint64_t next;
    uint64_t *batches;
    uint32_t batches_count;
};

/* Whether untrusted arrears are possible after that many commits. */
bool arrears_fit(const struct arrears *arrears, uint64_t commits);
bool arrears_include(const struct arrears *arrears, uint64_t batch);

/* One request of one worker. Its broker, the origin, gives each a higher ticket. */
struct attempt {
    uint64_t origin, ticket;
    uint32_t worker;
};

static inline bool attempts_equal(struct attempt a, struct attempt b)
{
    return a.origin == b.origin && a.ticket == b.ticket;
}

struct commit {
    struct attempt attempt;
    uint64_t batch;
    uint64_t age; /* Its staleness: the commits before it that its weights lacked. */
};

/* The ages of all commits of an era. */
struct ages {
    uint64_t total, most;
    uint64_t *counts; /* By bucket. */
    uint32_t counts_count;
};

/* What has been committed. Every server keeps one; see common/book.h. */
struct book {
    struct state_name state;
    uint32_t era; /* The plan under which a worker last gave the servers a whole state. */
    struct arrears arrears;
    struct commit *latest; /* Up to COMMIT_WINDOW, oldest first. */
    uint32_t latest_count;
    struct commit *winners; /* Each worker's last. */
    uint32_t winners_count;
    struct ages ages;
};

/* In a report. Until the broker is frozen, it has no list but that of the ages. */
struct server_report {
    struct book book;
    uint64_t held;     /* The stripes that it has, at the book's state. */
    uint64_t assigned; /* Those for which it has the staged gradients. */
    struct attempt *staged;
    uint32_t staged_count;
    bool open;           /* Every server of its plan has its stripes. */
    uint64_t recomputed; /* Its own workers' pushes that were not committed. */
};

/* In a plan. Without a sequencer there are no servers. */
struct serving {
    uint64_t sequencer;
    struct spec spec;
    struct book book;
};

/* A node's part in it. */
struct plan_shard {
    struct cover primary, backup;
    uint64_t held; /* The stripes that it can bring to the base. It drops the others. */
};

static inline uint64_t shard_stripes(const struct plan_shard *shard)
{
    return stripes_in(shard->primary) | stripes_in(shard->backup);
}

/* How much a pull brings. */
enum depth {
    DEPTH_CHANGES, /* The dense values, and the rows that have changed `since` a state. */
    DEPTH_VALUES,
    DEPTH_STATE, /* With the optimizer's, to be saved. */
    DEPTH_ALL,   /* For another server. */
};

/* Of a stripe. */
uint64_t depth_size(const struct striping *striping, enum depth depth);

enum gradient_lane { LANE_PRIMARY, LANE_BACKUP, LANE_ROWS, GRADIENT_LANES };

/* Those with a `size` are parcels. Nearly all name an `attempt`. */
enum errand_kind {
    /* To the sequencer. */
    ERRAND_READY,
    ERRAND_WANT,    /* Any `batch` but that one. If `idle`, only a save. If `leaving`, one now. */
    ERRAND_CLAIM,   /* The worker has had `batch` since an earlier plan. */
    ERRAND_RELEASE, /* Others should have its batch, or its save. */
    ERRAND_STAGED,  /* For `batch`, on weights `since` a state. The server has heard of `step`. */
    ERRAND_HEARD,   /* Only that. */
    ERRAND_SAVED,   /* `step` */
    ERRAND_PARTING, /* A node is leaving without the coordinator, so the state is to be saved. */
                    /* From the sequencer. */
    ERRAND_OPEN,
    ERRAND_LEASE,  /* `batch`, after `step` commits. */
    ERRAND_COMMIT, /* To servers and the origin: `batch`, `age`, and the `step` that it makes. */
    ERRAND_REJECT, /* To the same. */
    /* To servers. The sequencer pulls for a save, and the answers repeat `age` and `arrears`. */
    ERRAND_PUSH,     /* `batch`, `since`, `update`, and the `size` of the rows. */
    ERRAND_GRADIENT, /* The lane `index`. */
    ERRAND_PULL,     /* To this `depth`, of at least `step`. */
    /* From servers. A founder sends stripes too, with `arrears`. */
    ERRAND_STRIPE, /* The one at `index`, to this `depth`. */
    ERRAND_PULLED, /* Ends an answer, of the state `step`. It has any changes. */
};

/* Between brokers, inside a letter; see broker/post.h. */
struct errand {
    enum errand_kind kind;
    struct attempt attempt;
    uint64_t batch, step, since, age, size;
    uint32_t index;
    enum depth depth;
    bool idle, leaving;
    struct arrears arrears;
    struct update update;
};

/* From a worker. Its broker's answer repeats the serial number. */
struct want {
    uint64_t serial;
    bool idle; /* It takes no batch, but can save. */
};

/* Comes with the dense gradients and the rows, unless the update is empty. */
struct push {
    uint64_t serial;
    struct update update;
    double loss, lr;
};

struct step_lease {
    uint64_t serial, batch;
};

struct push_verdict {
    uint64_t serial;
    bool counted;
    uint64_t age;
};

/* Comes with every stripe to DEPTH_VALUES if it is `whole`, and else with these stripes' changes.
 */
struct pulled {
    bool whole;
    struct cover stripes;
};

/* Comes with every stripe to DEPTH_STATE. In a GATHERED they are to be saved. A FOUND without them
 * asks for them, and `id.save.attempt` is then the plan. */
struct whole_state {
    struct share_id id;
    struct arrears arrears;
};

extern const struct schema book_schema, server_report_schema, serving_schema, plan_shard_schema,
    errand_schema, want_schema, push_schema, step_lease_schema, push_verdict_schema, pulled_schema,
    whole_state_schema;

#endif

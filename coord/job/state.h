/* state.h: the job's durable record, its progress, its outcome and its faults. */
#ifndef PACE_COORD_JOB_STATE_H
#define PACE_COORD_JOB_STATE_H

#include "common/proto/record.h"
#include "common/util/strbuf.h"

/* How long to wait for what is probably coming: a starting worker, or a silent node with state. */
enum { LONG_DEADLINE_MS = 60000 };

enum { MAX_PREVIOUS_RUNS = 64 };

/* What the database held when this run began. Parts of it are stored again until the run has
 * trained. */
struct former_record {
    struct arena *arena; /* NULL once the record is no longer needed. */
    struct record record;
};

struct job {
    /* The record's members and status are filled in only when it is stored. */
    struct record record;
    struct state_version starts[LINEAGE_MAX]; /* The memory of the record's lineage. */
    uint64_t previous_runs[MAX_PREVIOUS_RUNS];
    struct arena *spec_arena, *description_arena;
    char *origin_place;   /* The memory of the record's origin. */
    char *ending_reason;  /* Likewise. */
    uint64_t spec_digest; /* As in a heartbeat reply: 0 until this run has settled on a spec. */
    struct former_record former;
    uint64_t resume_from; /* As in the options, from the start until a plan has gone back. */

    /* These are lifecycle.c's. */
    bool started;      /* Plans may have a recovery point. */
    bool trained;      /* A plan has given workers something to do. */
    bool started_here; /* This coordinator started the run, at `started_at_ms`. */
    bool end_planned;  /* A plan that ends the job was decided at `ended_at_ms`. */
    uint64_t started_at_ms, ended_at_ms;
    bool stopping, signalled;
    bool stop_is_final; /* The program has asked for a stop that is no pause. */
    bool is_extended;   /* This start goes on whether or not the job had ended. */
    bool disowned;      /* The program has failed the job, so no further state of it is saved. */
    uint64_t stop_at;   /* As in the first heartbeat that had one. */
    enum job_state outcome;
    bool ends_with_state; /* The newest checkpoint is the final state. */
    char *reason, *first_error;
    char *failure_after_stop; /* Why the job is to fail once it has saved. */

    /* These are progress.c's. */
    uint64_t head;        /* The number of steps that are known to be complete. */
    uint64_t former_head; /* As the last coordinator stored it, until a plan has a base. Else 0. */
    uint64_t length;      /* The steps of a sharded stream, once a worker has found them. Else 0. */
    bool has_stepped;     /* In this run, the head has been beyond the newest checkpoint. */
    struct progress progress;                 /* The latest loss and learning rate. */
    uint64_t furthest_head, furthest_applied; /* A stop that saves less than these loses work. */
    uint64_t redoing_from; /* The step that the job went back to, until it moves on. Or NEVER. */
};

/* The parts of one revision of the record that brokers are told only once they are durable. */
struct stored {
    uint64_t revision;
    uint64_t spec_digest;
    struct keep keep; /* Without the ids of previous runs. */
};

struct record_store {
    struct stored stored, storing;
    bool in_flight;
    uint64_t sent_at_ms;
    char *database_problem; /* Why the database cannot be written, or NULL. */
};

/* One or more causes that struck before the job recovered, and what they cost. */
struct fault {
    bool open;
    uint64_t since_ms; /* When it was opened, or closed without a cause. */
    uint32_t causes, generation;
    struct strbuf cause, node, worker;
    bool slots_moved, shards_moved;
    uint64_t back_to, lost_steps;
    double lost_ms;
};

struct faults {
    struct fault current;
    uint64_t count; /* Of causes, over the whole run. */
    char *first;
};

#endif

/* record.h: the coordinator's durable state, from which it recovers after its own death. */
#ifndef PACE_COMMON_PROTO_RECORD_H
#define PACE_COMMON_PROTO_RECORD_H

#include "common/proto/map.h"
#include "common/proto/status.h"

struct member {
    const char *name;
    uint64_t incarnation;
    bool had_slots; /* One of its workers has slots. */
};

/* An end of the job that has been decided, of which some nodes may not have heard. */
struct decided_end {
    enum job_state outcome; /* JOB_WAITING for none. */
    bool with_state;        /* The newest checkpoint is the final state. */
    const char *reason;
};

struct record {
    uint64_t revision;
    uint64_t job_id;
    uint64_t run_id;
    uint64_t *previous_runs; /* See struct keep. */
    uint32_t previous_runs_count;
    uint64_t resumed_from; /* The --resume-from that has been obeyed, while it is still given. */
    uint64_t corrupt_from; /* States of this step or later are not to be used, unless it is 0. */
    struct state_version corrupt; /* As in struct keep. */
    uint64_t redo_from; /* After a rollback, the job must get to this step again. 0 once it has. */
    /* The step of the last checkpoint at which all replicas are known to have agreed. */
    uint64_t checked_at;
    /* The replicas that were last compared have a history of agreeing to the bit. */
    bool rounds_alike;
    const char *shared_dir; /* The last run's --checkpoint-dir, for clients. */
    bool one_machine;       /* The last run kept every node's folder under the job's. */
    uint32_t plan;          /* The highest plan number reserved, with or without a base. */
    struct lineage lineage;
    struct spec spec; /* No steps until a worker has brought one. */
    struct checkpoint *checkpoints;
    uint32_t checkpoints_count;
    struct member *members; /* The nodes of the last plan, until the job has ended. */
    uint32_t members_count;
    uint32_t threads;   /* Threads for each worker, once the job has run in exact mode. */
    uint64_t first_map; /* The id of the oldest map that is kept. */
    struct map_key last_evicted_map; /* The newest map that is no longer kept. */
    struct status status;            /* Only for showing while no coordinator runs. */
    struct description description;
    struct origin origin;
    struct early_end early_end;
    struct passes passes;
    struct decided_end ending; /* Only in a place, where any node may take over. */
};

extern const struct schema record_schema;

#endif

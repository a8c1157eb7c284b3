/* status.h: what the coordinator tells people. The field names are those of the JSON output. */
#ifndef PACE_STATUS_H
#define PACE_STATUS_H

#include "common/control.h"

enum node_state { NODE_UP, NODE_DRAINING, NODE_DOWN, NODE_LEFT, NODE_EXCLUDED };

extern const char *const node_state_names[];

struct worker_status {
    const char *name;
    enum worker_state state;
    uint32_t pid;
    uint64_t step;
    uint32_t slots, restarts;
    uint64_t commits;                    /* In async mode. */
    const char *gpu;                     /* As in "cuda:1". */
    const char *operation, *waiting_for; /* As in struct group_wait. */
    double waiting_seconds;
};

struct node_status {
    const char *name;
    enum node_state state;
    uint32_t pid, checkpoint_pid;
    const char *address;
    enum sum_kind sum;
    double shard, backup; /* In async mode: its parts of the parameters, from 0 to 1. */
    bool sequencer;
    struct worker_status *workers;
    uint32_t workers_count;
};

struct coordinator_status {
    uint32_t pid;
};

struct checkpoint_status {
    uint64_t step;
};

struct staleness_bucket {
    uint64_t up_to, commits;
};

/* Since the servers last took a state from a worker. */
struct staleness {
    uint64_t bound, most, recomputed;
    double mean;
    struct staleness_bucket *buckets;
    uint32_t buckets_count;
};

enum mode { MODE_SYNC, MODE_ASYNC };

struct status {
    enum job_state state;
    const char *reason;
    enum mode mode;
    uint64_t step, epoch;
    uint64_t total_steps; /* 0 if it is not known. */
    double loss, lr, samples_per_second, seconds_left;
    struct staleness staleness;
    uint32_t plan;
    struct coordinator_status coordinator;
    uint32_t checkpoints; /* How many are published. `checkpoint` is the newest. */
    struct checkpoint_status checkpoint;
    bool saving; /* A checkpoint is on its way to the disks. */
    const char *checkpoint_problem;
    struct node_status *nodes;
    uint32_t nodes_count;
};

static inline bool status_has_steps(const struct status *status)
{
    return status->total_steps > 0 || status->step > 0;
}

struct event {
    uint64_t id; /* The database adds this and the time. */
    double time;
    enum event_kind kind;
    uint64_t step;
    const char *node, *worker, *text;
    double loss, lr; /* The latest that were known. */
};

extern const struct schema status_schema, event_schema;

#endif

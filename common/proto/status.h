/* status.h: the status, events and history that the coordinator shows to users. status.c has their
 * JSON keys. */
#ifndef PACE_COMMON_PROTO_STATUS_H
#define PACE_COMMON_PROTO_STATUS_H

#include "common/proto/control.h"

enum node_state { NODE_UP, NODE_DRAINING, NODE_DOWN, NODE_LEFT, NODE_EXCLUDED };

extern const char *const node_state_names[], *const bottleneck_kind_names[];

struct worker_status {
    const char *name;
    enum worker_state state;
    uint32_t pid;
    uint64_t step;
    uint32_t slots, restarts;
    uint64_t commits;                    /* In async mode. */
    const char *gpu;                     /* As in "cuda:1". */
    const char *operation, *waiting_for; /* As in struct group_wait. */
    double operation_seconds;
    double computing_seconds, waiting_seconds; /* Since its node started. */
    double busy;              /* The fraction of recent time that it spent computing. */
    double heartbeat_seconds; /* Since it was last known to be well. */
};

struct node_status {
    const char *name;
    enum node_state state;
    uint32_t pid, checkpoint_pid;
    const char *address;
    enum sum_kind sum;
    double shard, backup; /* In async mode: its parts of the parameters, from 0 to 1. */
    bool sequencer;
    double heartbeat_seconds;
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

/* Staleness since the servers were last initialized by a worker. */
struct staleness {
    uint64_t bound, most, recomputed;
    double mean;
    struct staleness_bucket *buckets;
    uint32_t buckets_count;
};

enum mode { MODE_SYNC, MODE_ASYNC };

enum bottleneck_kind {
    BOTTLENECK_NONE,
    BOTTLENECK_WORKER,
    BOTTLENECK_SLOTS,
    BOTTLENECK_LINK,
    BOTTLENECK_NODE, /* All of its links. */
    BOTTLENECK_NETWORK,
    BOTTLENECK_SUM,
    BOTTLENECK_SPREAD, /* Much waiting, and for nothing in particular. */
};

/* What holds up a job that is moving. */
struct bottleneck {
    enum bottleneck_kind kind;
    const char *name, *peer; /* A worker, a node, or the two ends of a link. */
    const char *text;
};

/* As in struct download. */
struct transfer_status {
    enum download_kind kind;
    const char *from, *to;
    uint64_t bytes, total_bytes;
    double stalled_seconds;
    const char *problem;
};

struct status {
    enum job_state state;
    const char *reason;
    enum mode mode;
    uint64_t step, epoch;
    uint64_t total_steps; /* 0 if it is not known. */
    double loss, lr, samples_per_second, seconds_left;
    double steps_per_second;
    double goodput, seconds, lost_seconds; /* See coord/monitor/goodput.h. */
    struct bottleneck bottleneck;
    struct metric *metrics; /* The latest value of each metric. */
    uint32_t metrics_count;
    uint64_t faults;         /* In this run. */
    const char *first_fault; /* Its cause. */
    struct staleness staleness;
    uint32_t plan;
    struct coordinator_status coordinator;
    uint32_t checkpoints; /* How many are committed. `checkpoint` is the newest. */
    struct checkpoint_status checkpoint;
    bool saving; /* A checkpoint is on its way to the disks. */
    const char *checkpoint_problem;
    struct transfer_status *transfers;
    uint32_t transfers_count;
    uint64_t departed_nodes; /* How many nodes are no longer listed. */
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
    double loss, lr;   /* The latest that were known. */
    const char *cause; /* The cause of a fault, or of a part of one if the text says more. */
    /* Only a fault has these. */
    const char *action;
    double lost_seconds;
    uint64_t lost_steps;
};

/* A worker has entered a new state. Without a worker, this marks the start of a run. */
struct state_change {
    double time; /* The database adds it. */
    const char *worker;
    enum worker_state state;
};

/* What the dashboard draws. Each list is oldest first. */
struct history {
    struct time_series *series_list;
    uint32_t series_list_count;
    struct state_change *state_changes;
    uint32_t state_changes_count;
    struct event *events;
    uint32_t events_count;
};

extern const struct schema status_schema, event_schema, state_change_schema, history_schema;

#endif

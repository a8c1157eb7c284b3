/* metrics.h: a job's telemetry: time series, time accounting and traces. Correctness depends on
 * none of it. */
#ifndef PACE_COMMON_PROTO_METRICS_H
#define PACE_COMMON_PROTO_METRICS_H

#include "common/util/schema.h"

enum { MAX_METRICS = 100, MAX_METRIC_NAME = 100 };

/* The time series that Paceline records itself. */
#define SERIES_LOSS "loss"
#define SERIES_LR "lr"
#define SERIES_SAMPLES "samples_per_second"
#define SERIES_STEPS "steps_per_second"
#define SERIES_SECONDS "seconds"
#define SERIES_LOST "lost_seconds"

/* The mean of `count` values, of which the latest is from when `step` steps were complete. */
struct point {
    uint64_t step;
    double value;
    uint64_t count;
};

/* See common/proto/time_series.h. */
struct time_series {
    const char *name;
    bool logged;          /* The program logged it, so it may have any name. */
    uint64_t from;        /* The lowest step that has changed since it was stored, or NEVER. */
    struct point *points; /* By step. */
    uint32_t points_count;
    uint64_t stride; /* Not sent. */
};

/* A batch of a node's metrics. Heartbeats repeat it until it is acknowledged. */
struct metric_batch {
    uint64_t number;
    struct time_series *series_list;
    uint32_t series_list_count;
};

/* A value from pace_job_log(). */
struct metric {
    const char *name;
    uint64_t step;
    double value;
};

struct metrics {
    struct metric *items;
    uint32_t items_count;
};

bool metric_name_is_valid(const char *name);

struct time_spent {
    uint64_t computing_us, waiting_us;
};

struct workload {
    struct time_spent total;
    struct time_spent recent; /* Zeroed until enough has been measured under the plan. */
    uint64_t silent_ms;       /* How long it has been computing without sending a message. */
};

/* A node's last few seconds. A delay is that of both directions together, under the job's load. */
struct traffic {
    double summing;       /* The fraction of the time that the broker spent summing. */
    uint64_t step_us;     /* 0 without steps. */
    double steps_per_sum; /* Between the nodes. Above 1 with local steps. */
    uint32_t links;       /* How many links have been measured. */
    uint64_t slowest_peer, slowest_us, fastest_us;
    double bytes_per_second; /* From the slowest peer. */
    uint64_t round_trip_us;  /* To that peer, without any load. */
};

enum activity {
    ACTIVITY_NONE,
    ACTIVITY_COMPUTE,
    ACTIVITY_FOLLOW, /* The worker applies steps in which it has no slots. */
    ACTIVITY_SUM,
    ACTIVITY_NETWORK,
    ACTIVITY_WAIT,
    /* The worker has delivered. Only all nodes' traces together tell what it waits for. */
    ACTIVITY_ALLREDUCE,
};

struct interval {
    uint64_t step, begin_us, end_us;
    uint32_t track; /* A row of the trace: the broker's first, and then one for each worker. */
    enum activity activity;
};

/* A client's request for what a node did in some steps, and then the answer. */
struct trace {
    uint64_t client, ticket;
    const char *node, *error;
    uint64_t first_step, last_step;
    uint64_t now_us; /* On the same clock as the intervals. */
    double wall_seconds;
    uint64_t oldest_step; /* The oldest step that the node remembers in full. */
    uint64_t run_id;      /* Tells the job's runs apart. */
    bool has_steps;
    struct interval *intervals; /* By their end. */
    uint32_t intervals_count;
};

extern const struct schema time_series_schema, metric_batch_schema, metric_schema, metrics_schema,
    workload_schema, traffic_schema, trace_schema;

#endif

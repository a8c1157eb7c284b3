/* state.h: the measures that the coordinator keeps for people. No decision depends on them. */
#ifndef PACE_COORD_MONITOR_STATE_H
#define PACE_COORD_MONITOR_STATE_H

#include "common/proto/message.h"
#include "common/proto/time_series.h"

/* A step has stalled once it has taken this much longer than twice the usual time. */
enum { STALL_MS = 2000 };

enum { RATE_SAMPLES = 20 };

struct rate_sample {
    uint64_t at_ms, step;
};

struct throughput {
    uint64_t head_moved_ms;
    struct rate_sample samples[RATE_SAMPLES]; /* Oldest first. */
    uint32_t samples_count;
    bool has_reported; /* There has been a progress event, the last at this step and time. */
    uint64_t reported_step, reported_ms;
};

struct staleness_monitor {
    struct commit_log log; /* It has only a state, an init plan and the counts of staleness. */
    uint64_t bound;        /* As it last was while the job ran. */
};

struct node_history {
    uint64_t metrics_acked;
    bool has_state[MAX_NODE_WORKERS]; /* The database has been sent this worker's `state`. */
    uint8_t state[MAX_NODE_WORKERS];
    bool told_surplus; /* A warning has said that the node only follows. */
};

struct history_recorder {
    struct series_list series_list;
    uint64_t store_at_ms;
    bool warned;
};

struct goodput {
    bool running, closed;
    bool resuming;            /* The open stretch is the first after a resume. */
    bool stalled;             /* The last stretch had a stall. */
    uint64_t step, at_ms;     /* The last known end of a step. */
    double total_ms, lost_ms; /* Up to that moment. */
    double usual_ms, usual_steps;
    uint64_t stretches;
};

#endif

/* state.h: what a node measures of itself, for heartbeats and traces. */
#ifndef PACE_BROKER_MONITOR_STATE_H
#define PACE_BROKER_MONITOR_STATE_H

#include "broker/transport/link.h"

struct usage {
    struct interval current;      /* The activity that is under way, which has no end yet. */
    struct time_spent time_spent; /* The totals before `current`. */
    struct time_spent marks[RECENT_MARKS];
    uint64_t heard_at_ms;
};

struct window_mark {
    uint64_t at_us, head, summed_us, moves;
};

struct timeline {
    struct window_mark marks[RECENT_MARKS];
    uint64_t moves;     /* Of the head. */
    bool settled;       /* The plan's first step, which may be unlike the others, is done. */
    uint64_t head;      /* The head as last seen. */
    uint64_t moved_ms;  /* When that last changed. */
    uint64_t summed_us; /* The reducer's busy time, as last seen. */
    struct interval *intervals; /* A ring of the latest. */
    uint32_t intervals_count, next;
    uint64_t oldest_step;
};

/* The round trip to the coordinator. */
struct round_trip {
    uint64_t ms;                    /* 0 until it is known. */
    uint64_t heartbeat, sent_at_ms; /* The heartbeat that is being timed, or 0. */
};

struct heartbeats {
    uint64_t sent;
    struct round_trip round_trip;
};

#endif

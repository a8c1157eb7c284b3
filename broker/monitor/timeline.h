/* timeline.h: where a node's time goes, for `paceline status` and `paceline trace`. Pure. */
#ifndef PACE_BROKER_MONITOR_TIMELINE_H
#define PACE_BROKER_MONITOR_TIMELINE_H

#include "common/proto/metrics.h"

/* "Recent" is since the older of two marks, which move on every few seconds. */
enum { OLDER, NEWER, RECENT_MARKS };

struct usage {
    struct interval current;      /* It has no end yet. */
    struct time_spent time_spent; /* Before that. */
    struct time_spent marks[RECENT_MARKS];
    uint64_t heard_at_ms;
};

struct mark {
    uint64_t at_us, head, summed_us;
};

struct timeline {
    struct mark marks[RECENT_MARKS];
    bool settled;       /* The plan's first step, which may be unlike the others, is done. */
    uint64_t head;      /* As last seen, */
    uint64_t moved_ms;  /* since this time. */
    uint64_t summed_us; /* The reducer's count, as last seen. */
    struct interval *intervals; /* A ring of the latest. */
    uint32_t intervals_count, next;
    uint64_t oldest_step;
};

struct broker;
struct worker;

/* Before and after the broker acts on an event. */
void timeline_observe(struct broker *broker);
void timeline_on_plan(struct broker *broker);

struct workload timeline_workload(const struct broker *broker, const struct worker *worker);
struct traffic timeline_traffic(const struct broker *broker);

#endif

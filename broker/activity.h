/* activity.h: where a node's time goes, for `paceline status` and `paceline trace`. Pure. */
#ifndef PACE_ACTIVITY_H
#define PACE_ACTIVITY_H

#include "common/measures.h"

/* "Recent" is since the older of two marks, which move on every few seconds. */
enum { OLDER, NEWER, RECENT_MARKS };

struct occupation {
    struct stint current; /* It has no end yet. */
    struct spent spent;   /* Before that. */
    struct spent marks[RECENT_MARKS];
    uint64_t heard_at_ms;
};

struct mark {
    uint64_t at_us, head, summed_us;
};

struct timeline {
    struct mark marks[RECENT_MARKS];
    bool settled;         /* The plan's first step, which may be unlike the others, is done. */
    uint64_t head;        /* As last seen, */
    uint64_t moved_ms;    /* since this time. */
    uint64_t summed_us;   /* The summer's count, as last seen. */
    struct stint *stints; /* A ring of the latest. */
    uint32_t stints_count, next;
    uint64_t oldest_step;
};

struct broker;
struct worker;

/* Before and after the broker acts on an event. */
void activity_observe(struct broker *broker);
void activity_on_plan(struct broker *broker);

struct workload activity_workload(const struct broker *broker, const struct worker *worker);
struct traffic activity_traffic(const struct broker *broker);

#endif

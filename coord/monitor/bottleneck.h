/* bottleneck.h: finds who or what holds up a job that is moving, from the last few seconds of each
 * node's measures.
 *
 * Workers in lockstep all take the same time for a step, so the one that computes for most of it
 * sets the pace. The time that even this one spends waiting goes to the network, or to the sums. */
#ifndef PACE_COORD_MONITOR_BOTTLENECK_H
#define PACE_COORD_MONITOR_BOTTLENECK_H

#include "coord/context.h"

struct bottleneck_verdict {
    enum bottleneck_kind kind;
    struct strbuf name, text;
    const char *peer;
    double share; /* The part of the time that it costs. */
};

/* The part of the time that was spent computing, or NaN if none has been measured. */
double bottleneck_busy_share(struct time_spent time_spent);

/* The verdict's kind is BOTTLENECK_NONE if nothing is worth naming. */
struct bottleneck_verdict bottleneck_find(const struct coord *coord);

#endif

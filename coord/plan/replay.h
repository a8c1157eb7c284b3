/* replay.h: how far a worker can get by replaying the results that brokers have logged. Heartbeats
 * list the logs only while their brokers are fenced. */
#ifndef PACE_COORD_PLAN_REPLAY_H
#define PACE_COORD_PLAN_REPLAY_H

#include "coord/context.h"
#include "coord/membership/nodes.h"

/* The highest step that a worker with a valid state can reach with the logs of those in
 * `filter`. */
uint64_t replay_reach(const struct coord *coord, const struct worker_heartbeat *worker,
                      enum filter filter);

#endif

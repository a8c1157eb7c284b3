/* leader.h: who leads outside the loop, where no plan says so. */
#ifndef PACE_BROKER_WORKERS_LEADER_H
#define PACE_BROKER_WORKERS_LEADER_H

#include "broker/context.h"

/* Whether a worker that starts now leads until its first step. Rank 0 does, unless the job is under
 * way on other workers. It is settled before the start, so that asking never waits. */
bool leader_before_loop(const struct broker *broker, uint32_t index);

/* Whether a worker that has left the loop leads. Without the coordinator's verdict, the one that
 * led in the loop does, and in async mode rank 0. */
bool leader_after_leaving(const struct broker *broker, const struct worker *worker);

#endif

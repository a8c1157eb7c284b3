/* readiness.h: decides when a follower has caught up far enough to be given slots. */
#ifndef PACE_BROKER_REPLICA_READINESS_H
#define PACE_BROKER_REPLICA_READINESS_H

#include "broker/context.h"

void readiness_advance(struct broker *broker, struct worker *worker);
void readiness_on_plan(const struct broker *broker, struct worker *worker);

#endif

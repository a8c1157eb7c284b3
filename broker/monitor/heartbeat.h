/* heartbeat.h: the heartbeat: everything that the coordinator needs to know of this node, each
 * time. */
#ifndef PACE_MONITOR_HEARTBEAT_H
#define PACE_MONITOR_HEARTBEAT_H

#include "broker/context.h"

void heartbeat_on_answer(struct broker *broker, uint64_t number);
struct liveness heartbeat_liveness(const struct broker *broker, const struct worker *worker);
void heartbeat_send(struct broker *broker);

#endif

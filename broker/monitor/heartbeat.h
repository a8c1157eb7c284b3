/* heartbeat.h: the heartbeat to the coordinator. Each carries the node's whole situation, so a lost
 * one needs no handling. */
#ifndef PACE_BROKER_MONITOR_HEARTBEAT_H
#define PACE_BROKER_MONITOR_HEARTBEAT_H

#include "broker/context.h"

/* Times the round trip, given the number of the heartbeat that a reply answers. */
void heartbeat_on_answer(struct broker *broker, uint64_t number);

struct liveness heartbeat_liveness(const struct broker *broker, const struct worker *worker);
void heartbeat_send(struct broker *broker);

#endif

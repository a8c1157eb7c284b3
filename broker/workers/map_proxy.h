/* map_proxy.h: relays a worker's `job.map` requests to the coordinator (coord/policy/maps.c).
 * Messages may be lost, so a request is repeated with back-off until it is answered. */
#ifndef PACE_BROKER_WORKERS_MAP_PROXY_H
#define PACE_BROKER_WORKERS_MAP_PROXY_H

#include "broker/context.h"

void map_proxy_forget(struct worker *worker);
void map_proxy_on_ask(struct worker *worker, struct message *message);
void map_proxy_on_answer(struct broker *broker, const struct message *message);

/* A new plan may mean that a call is free again, so a worker that waits asks at once. */
void map_proxy_on_plan(struct worker *worker);

void map_proxy_advance(struct broker *broker, struct worker *worker);

#endif

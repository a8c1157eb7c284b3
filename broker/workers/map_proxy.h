/* map_proxy.h: between a worker's map and the coordinator, where any message may be lost. */
#ifndef PACE_WORKERS_MAP_PROXY_H
#define PACE_WORKERS_MAP_PROXY_H

#include "broker/context.h"

void map_proxy_forget(struct worker *worker);
void map_proxy_on_ask(struct worker *worker, struct message *message);
void map_proxy_on_answer(struct broker *broker, const struct message *message);
void map_proxy_advance(struct broker *broker, struct worker *worker);

#endif

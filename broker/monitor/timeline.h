/* timeline.h: where a node's time goes, for `paceline status` and `paceline trace`. */
#ifndef PACE_BROKER_MONITOR_TIMELINE_H
#define PACE_BROKER_MONITOR_TIMELINE_H

#include "broker/context.h"

/* Records what each worker is doing now. Call it after anything that may have changed that. */
void timeline_observe(struct broker *broker);

void timeline_on_worker_event(const struct broker *broker, struct worker *worker);
void timeline_clear(struct broker *broker);
void timeline_on_plan(struct broker *broker);
struct workload timeline_workload(const struct broker *broker, const struct worker *worker);
struct traffic timeline_traffic(const struct broker *broker);
void timeline_trace(const struct broker *broker, struct trace *trace);

#endif

/* metrics.h: batches the loss, the learning rate and the program's own metrics for the coordinator.
 * Heartbeats repeat one batch until it is acknowledged, and the next gathers meanwhile. */
#ifndef PACE_BROKER_WORKERS_METRICS_H
#define PACE_BROKER_WORKERS_METRICS_H

#include "broker/context.h"

void metrics_on_progress(struct broker *broker);
void metrics_add_logged(struct broker *broker, const struct metrics *metrics);

/* Drops the points that a plan rolls back. Call it before the head is set to the plan's base. */
void metrics_on_plan(struct broker *broker);

struct metric_batch metrics_next_batch(struct broker *broker);

void metrics_init(struct broker *broker);
void metrics_clear(struct broker *broker);

#endif

/* metrics.h: the loss, the learning rate and the program's own metrics, on their way to the
 * coordinator. One batch is repeated until it has arrived, and the next gathers meanwhile. */
#ifndef PACE_WORKERS_METRICS_H
#define PACE_WORKERS_METRICS_H

#include "broker/context.h"

void metrics_on_progress(struct broker *broker);
void metrics_add_logged(struct broker *broker, const struct metrics *metrics);
void metrics_on_plan(struct broker *broker); /* Before the head is set to its base. */
struct metric_batch metrics_next_batch(struct broker *broker);

void metrics_init(struct broker *broker);
void metrics_clear(struct broker *broker);

#endif

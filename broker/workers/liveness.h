/* liveness.h: hang detection. It times how long a worker has had something to do and said
 * nothing. */
#ifndef PACE_BROKER_WORKERS_LIVENESS_H
#define PACE_BROKER_WORKERS_LIVENESS_H

#include "broker/context.h"

/* Returns that time, or 0 if the worker is not busy. */
uint64_t liveness_quiet_ms(const struct broker *broker, const struct session *session);

/* Whether the worker is in the loop, and has not been quiet for longer than the patience. One that
 * has must speak again: to lose its slots ends the wait for it, but does not show that it runs. */
bool liveness_is_responsive(const struct broker *broker, const struct worker *worker);

/* Whether the broker is waiting for the worker, rather than the worker for the broker. */
bool worker_is_busy(const struct broker *broker, const struct worker *worker);

void liveness_on_message(struct worker *worker);

/* Starts or stops the worker's quiet time, according to whether it is busy. */
void liveness_track(const struct broker *broker, struct worker *worker);

void liveness_end_if_hung(struct broker *broker, struct worker *worker);
void liveness_discount_absence(struct broker *broker, uint64_t absence_ms);

#endif

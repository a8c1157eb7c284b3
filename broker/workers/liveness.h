/* liveness.h: whether a worker answers what it has been asked, and when it counts as hung. */
#ifndef PACE_WORKERS_LIVENESS_H
#define PACE_WORKERS_LIVENESS_H

#include "broker/context.h"

/* For how long the worker has had something to do, and said nothing. */
uint64_t liveness_quiet_ms(const struct broker *broker, const struct session *session);

/* Whether it is in the loop, and has not lately left a command unanswered. */
bool liveness_is_responsive(const struct broker *broker, const struct worker *worker);

/* Whether the next move is the worker's. */
bool worker_is_busy(const struct broker *broker, const struct worker *worker);

void liveness_on_message(struct worker *worker);

/* Starts or stops that clock. */
void liveness_track(const struct broker *broker, struct worker *worker);

void liveness_end_if_hung(struct broker *broker, struct worker *worker);
void liveness_discount_absence(struct broker *broker, uint64_t absence_ms);

#endif

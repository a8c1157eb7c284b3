/* pace.h: the measurements for straggler detection: how long each worker takes for its slots. Only
 * the coordinator sees who waits for whom, so it names the stragglers
 * (coord/policy/stragglers.c). */
#ifndef PACE_BROKER_SYNC_PACE_H
#define PACE_BROKER_SYNC_PACE_H

#include "broker/context.h"

/* Whether the node lacks the worker's contribution, or its share of the last state. */
bool pace_is_awaited(const struct broker *broker, const struct worker *worker);

void pace_on_delivery(struct broker *broker, struct worker *worker);
void pace_on_progress(struct worker *worker);

/* Returns the median time of a slot, which ignores an occasional pause. 0 until there are enough
 * steps. */
uint64_t pace_usual_slot_ns(const struct pace *pace);

void pace_on_lost_slots(const struct broker *broker, struct backoff *backoff);
void pace_on_plan(const struct broker *broker, struct worker *worker);

#endif

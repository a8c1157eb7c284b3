/* copy_tasks.h: making the copies of shares that the coordinator orders: a second one, one on the
 * shared dir, or one in place of what is damaged or lost. One share is fetched at a time, while the
 * last is written. */
#ifndef PACE_REPLICA_COPY_TASKS_H
#define PACE_REPLICA_COPY_TASKS_H

#include "broker/context.h"

bool copy_tasks_on_fragment(struct broker *broker, const struct message *message); /* Wants more. */
bool copy_tasks_are_fetching(const struct broker *broker, struct share_id id);

void copy_tasks_describe(const struct broker *broker, struct heartbeat *heartbeat);
void copy_tasks_advance(struct broker *broker);
void copy_tasks_discount_absence(struct broker *broker);

#endif

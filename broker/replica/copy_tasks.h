/* copy_tasks.h: checkpoint replication. A copy task is the coordinator's order to store a share: as
 * a second copy, in the shared dir, or in place of a corrupt or lost one. One share is fetched at a
 * time, while the one before is written. */
#ifndef PACE_BROKER_REPLICA_COPY_TASKS_H
#define PACE_BROKER_REPLICA_COPY_TASKS_H

#include "broker/context.h"

/* Returns true if the fragment belongs to its transfer, and more are wanted. */
bool copy_tasks_on_fragment(struct broker *broker, const struct message *message);

bool copy_tasks_are_fetching(const struct broker *broker, struct share_id id);

void copy_tasks_describe(const struct broker *broker, struct heartbeat *heartbeat);
void copy_tasks_advance(struct broker *broker);
void copy_tasks_discount_absence(struct broker *broker);

#endif

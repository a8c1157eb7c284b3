/* objects.h: keeps the objects of this node's workers, and fetches those of other nodes. See
 * common/proto/object.h. */
#ifndef PACE_BROKER_REPLICA_OBJECTS_H
#define PACE_BROKER_REPLICA_OBJECTS_H

#include "broker/context.h"

void objects_on_put(struct broker *broker, struct worker *worker, const struct message *message);
void objects_on_get(struct worker *worker, const struct object_request *request);

/* The span is empty if the object is gone. It holds no reference. */
struct span objects_find(const struct broker *broker, uint64_t number);

/* Returns true if the fragment belongs to the object that is being fetched, and more are wanted. */
bool objects_on_fragment(struct broker *broker, const struct message *message);

/* Answers the workers that wait, and drops the objects that the job has moved past. */
void objects_advance(struct broker *broker);

void objects_clear(struct broker *broker);

#endif

/* lifecycle.h: the node's membership of its job: whether it hears the right coordinator, how it
 * drains, and when it exits. */
#ifndef PACE_BROKER_LIFECYCLE_H
#define PACE_BROKER_LIFECYCLE_H

#include "broker/context.h"

/* Begins a graceful exit, for which the node first hands its work on. A second call does not
 * wait. */
void lifecycle_drain(struct broker *broker);

/* Has the coordinator fail the job. From now on the node starts no worker and makes no exit save.
 */
void lifecycle_fail_job(struct broker *broker, const char *reason);

/* Returns whether the reply turns this node away. Fails the node if that is final. */
bool lifecycle_is_refused(struct broker *broker, const struct heartbeat_reply *reply);

/* Tells a coordinator that has lost its database what the job is. */
void lifecycle_describe_job(struct broker *broker);

/* Records that the coordinator has been heard. Returns false if it runs another job. */
bool lifecycle_hear(struct broker *broker, const struct message *message);

void lifecycle_advance(struct broker *broker);

#endif

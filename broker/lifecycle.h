/* lifecycle.h: the node's place in its job: whether it hears the right coordinator, and when it
 * leaves. */
#ifndef PACE_MEMBERSHIP_H
#define PACE_MEMBERSHIP_H

#include "broker/context.h"

void lifecycle_drain(struct broker *broker);

/* Whether the reply turns this node away. */
bool lifecycle_is_refused(struct broker *broker, const struct heartbeat_reply *reply);

/* Tells a coordinator that has lost its database what the job is. */
void lifecycle_describe_job(struct broker *broker);

/* Takes note of a message from the coordinator. False if that runs another job. */
bool lifecycle_hear(struct broker *broker, const struct message *message);

void lifecycle_advance(struct broker *broker);

#endif

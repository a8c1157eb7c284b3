/* catch_up.h: the fetching side of state transfer, for a joiner or any worker that is behind.
 *
 * Missing results come from a peer's result log. If no log reaches back far enough, a whole state
 * comes from the base checkpoint, from a worker on this node, or from a peer (donor.h). Meanwhile
 * the log keeps the results that follow that state, and replica.h gives both to the worker.
 *
 * That fails if results arrive more slowly than they are made, or overflow the log. The node is
 * then outrun: it asks for slots, so that the job waits once while it gets the state. */
#ifndef PACE_BROKER_REPLICA_CATCH_UP_H
#define PACE_BROKER_REPLICA_CATCH_UP_H

#include "broker/context.h"

void catch_up_clear(struct catch_up *catch_up);
void catch_up_on_plan(struct broker *broker);

/* Returns true if the fragment belongs to one of its transfers, and more are wanted. */
bool catch_up_on_fragment(struct broker *broker, const struct message *message);

/* Whether a worker here waits for this checkpoint to be loaded. */
bool catch_up_is_loading(const struct broker *broker, struct save_id id);

/* Whether the node can catch up only if the job waits for it. */
bool catch_up_is_outrun(const struct broker *broker);

void catch_up_advance(struct broker *broker);
void catch_up_describe(const struct broker *broker, struct heartbeat *heartbeat);

#endif

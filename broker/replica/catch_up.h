/* catch_up.h: getting what a worker that is behind needs and this node lacks. Missing results come
 * from a peer's log. If none reaches back far enough, a copy of the state comes from the base
 * checkpoint, from a worker here or from a peer, while the log keeps the results that follow it.
 *
 * That cannot work if results come more slowly than they are made, or are more than the log holds.
 * Such a node is outrun: it asks for slots, so that the job waits while it gets the state once. */
#ifndef PACE_REPLICA_CATCH_UP_H
#define PACE_REPLICA_CATCH_UP_H

#include "broker/context.h"

void catch_up_clear(struct catch_up *catch_up);
void catch_up_on_plan(struct broker *broker);
bool catch_up_on_fragment(struct broker *broker, const struct message *message); /* Wants more. */
bool catch_up_is_loading(const struct broker *broker, struct save_id id);

bool catch_up_is_outrun(const struct broker *broker); /* It can only succeed if the job waits. */
void catch_up_advance(struct broker *broker);

void catch_up_describe(const struct broker *broker, struct heartbeat *heartbeat);

#endif

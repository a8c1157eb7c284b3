/* reply.h: what the coordinator sends to brokers: heartbeat replies and plans.
 *
 * A reply has all that its broker should know, so it may be sent at any time and a lost one needs
 * no care. Lower modules say when they have news, and their caller sends the replies. */
#ifndef PACE_COORD_HANDLERS_REPLY_H
#define PACE_COORD_HANDLERS_REPLY_H

#include "coord/context.h"

/* Has the next reply work out the common parts again. */
void reply_invalidate_cache(struct coord *coord);

void reply_send(struct coord *coord, const struct node *node);

/* Sends a reply to each node that is up, but not to the archive. */
void reply_to_nodes(struct coord *coord);

/* Sends a reply to each node and archive that is up, or with `members_only` to those not
 * dismissed. */
void reply_to_storages(struct coord *coord, bool members_only);

/* Sends a reply to each member whose copy tasks have changed. */
void reply_with_new_tasks(struct coord *coord);

/* Sends the current plan to its nodes, and a reply to any other that is up. */
void reply_with_plan(struct coord *coord);

/* Answers a node's heartbeat, and sends the plan again if the node is still waiting for it. */
void reply_to_heartbeat(struct coord *coord, struct node *node);

#endif

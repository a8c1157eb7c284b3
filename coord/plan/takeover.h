/* takeover.h: takes over a job of which the nodes know more than the database does, because that is
 * new or from a backup.
 *
 * The nodes have the state, so the coordinator takes their job id, their spec, and the lineage of
 * the latest plan that any of them has. Then it goes on as after a restart, and checkpoint/import.h
 * finds the checkpoints in their folders. */
#ifndef PACE_COORD_PLAN_TAKEOVER_H
#define PACE_COORD_PLAN_TAKEOVER_H

#include "coord/context.h"

/* Notes how far the stored record goes. */
void takeover_init(struct coord *coord);

/* Returns whether a heartbeat may be taken in. If not, its node has been turned away, or asked for
 * its account of the job. */
bool takeover_screen_heartbeat(struct coord *coord, const struct message *message);

/* Takes in a node's account of the job. */
void takeover_on_job(struct coord *coord, const struct message *message);

#endif

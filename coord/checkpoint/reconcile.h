/* reconcile.h: the pass over all checkpoints, which commits new ones and repairs committed ones. It
 * runs once for each heartbeat interval, and sooner when a module asks for it. */
#ifndef PACE_COORD_CHECKPOINT_RECONCILE_H
#define PACE_COORD_CHECKPOINT_RECONCILE_H

#include "coord/context.h"

void reconcile_init(struct coord *coord);

/* Makes a pass if one is due. Returns whether it did, in which case copy tasks may have changed. */
bool reconcile_advance(struct coord *coord);

/* Whether steps seem to be unsaved while some folder has yet to be searched. */
bool reconcile_may_find_more(const struct coord *coord);

/* Whether the nodes may go. A job that has finished leaves every checkpoint checked and whole. A
 * stop does not wait for that, and nor does a job without a recovery point, for which brokers check
 * nothing. */
bool reconcile_is_idle(const struct coord *coord);

/* Ends the passes, so that nodes which go now do not take their copies out of the record. */
void reconcile_close(struct coord *coord);

#endif

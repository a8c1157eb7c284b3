/* recovery_point.h: chooses the state that a new plan starts from, by the answers of the fenced
 * brokers.
 *
 * That is the furthest valid state that live workers or servers can reach, or the newest checkpoint
 * if that is further. These are the job's safety rules: the choice waits whenever a better state
 * may still turn up. */
#ifndef PACE_COORD_PLAN_RECOVERY_POINT_H
#define PACE_COORD_PLAN_RECOVERY_POINT_H

#include "coord/context.h"

/* Returns false if the choice must wait, as the change's `waiting_for` then says. It may conclude
 * the job. */
bool recovery_point_choose(struct coord *coord, struct recovery_point *base);

#endif

/* leavers.h: tells a worker that leaves the loop whether it must make an exit save.
 *
 * Such a worker may never come back, and may change its state. So the last one that has the state,
 * or can get it from the servers, saves it. The answers are given one by one, so of two that leave
 * together, the second is not told to count on the first. */
#ifndef PACE_COORD_POLICY_LEAVERS_H
#define PACE_COORD_POLICY_LEAVERS_H

#include "coord/context.h"

/* Answers each of the node's workers that asks. */
void leavers_on_heartbeat(struct coord *coord, struct node *node);

#endif

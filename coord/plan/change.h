/* change.h: the one path for every change of plan.
 *
 * A death, a silence, a straggler, a join, a drain, a save and the end of the job all go the same
 * way: store a new plan number, fence the brokers, choose a recovery point, store the plan, and
 * announce it. Each function makes one of these moves if its time has come, and coord.c does what
 * follows from it. */
#ifndef PACE_COORD_PLAN_CHANGE_H
#define PACE_COORD_PLAN_CHANGE_H

#include "coord/context.h"

/* STEADY to PREPARING: draws a new plan number, if the plan must change. */
void change_prepare(struct coord *coord);

/* PREPARING to FENCING, once the number is durable. Returns whether the brokers must now be told
 * the new fence. A restarted coordinator first waits to hear from every broker, so that steps stop
 * only briefly. */
bool change_fence(struct coord *coord);

/* FENCING to STORING, once every broker has answered and the recovery point is clear. Returns
 * whether it has made the next plan, and if so sets `base`. */
bool change_decide(struct coord *coord, struct recovery_point *base);

/* STORING to STEADY, once the plan is durable. Returns whether it has become the current one, which
 * the brokers must now be sent. */
bool change_install(struct coord *coord);

/* Starts over with a higher plan number. A plan that is being stored is still announced first. */
void change_start_over(struct coord *coord);

void change_clear(struct change *change);

#endif

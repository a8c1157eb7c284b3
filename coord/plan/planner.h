/* planner.h: fills in a plan once its recovery point is known: who does what, and where it stops
 * and saves. */
#ifndef PACE_COORD_PLAN_PLANNER_H
#define PACE_COORD_PLAN_PLANNER_H

#include "coord/context.h"

/* `plan` has only its number, and gets its memory from `arena`. */
void planner_fill(struct coord *coord, struct recovery_point base, struct plan *plan,
                  struct arena *arena);

#endif

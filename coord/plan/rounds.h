/* rounds.h: what local steps add to the plans of sync mode; see common/proto/local.h. */
#ifndef PACE_COORD_PLAN_ROUNDS_H
#define PACE_COORD_PLAN_ROUNDS_H

#include "coord/plan/candidates.h"

/* Fills in `plan->local`, once the plan has its holders. */
void rounds_fill_plan(const struct coord *coord, const struct candidates *candidates,
                      struct plan *plan, struct arena *arena);

/* Whether every holder has had to give up its state, as one does that is beyond a merge. */
bool rounds_have_lost_state(const struct coord *coord);

/* The current plan's number, if it awaits its holders and they all have a state. Otherwise 0. */
uint32_t rounds_find_holders_ready(const struct coord *coord);

#endif

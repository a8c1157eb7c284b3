/* desertion.h: ends a job all of whose workers have gone for good, unless one can be started to
 * save its state. */
#ifndef PACE_COORD_PLAN_DESERTION_H
#define PACE_COORD_PLAN_DESERTION_H

#include "coord/context.h"

void desertion_advance(struct coord *coord);

#endif

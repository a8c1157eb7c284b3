/* exclusion.h: chooses which end of a broken link the next plan does without.
 * membership/connectivity.h finds such links. */
#ifndef PACE_COORD_PLAN_EXCLUSION_H
#define PACE_COORD_PLAN_EXCLUSION_H

#include "coord/context.h"

/* Excludes or readmits at most one node, and asks for a new plan if it has. */
void exclusion_advance(struct coord *coord);

#endif

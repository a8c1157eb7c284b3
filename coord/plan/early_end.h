/* early_end.h: recording that the job ends short of its length, and is not merely paused.
 *
 * The end is recorded before its state is saved, and holds once that checkpoint is the newest. So
 * no crash can leave the last checkpoint without it, and the manifests have it too. */
#ifndef PACE_COORD_PLAN_EARLY_END_H
#define PACE_COORD_PLAN_EARLY_END_H

#include "coord/context.h"

/* Call it for a new plan, and again for the current one, since a pause may become a final stop. */
void early_end_follow(struct coord *coord, const struct owned_plan *owned);

#endif

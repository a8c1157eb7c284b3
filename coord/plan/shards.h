/* shards.h: places the stripes of the parameters on servers, each as a primary and as a backup. */
#ifndef PACE_COORD_PLAN_SHARDS_H
#define PACE_COORD_PLAN_SHARDS_H

#include "coord/context.h"

/* Sets each node's shards, and the sequencer. The plan's nodes say which stripes they hold. */
void shards_place(const struct coord *coord, struct plan *plan);

#endif

/* mode_sync.h: the operations of plan/mode.h for sync steps, in which each worker has a replica. */
#ifndef PACE_COORD_PLAN_MODE_SYNC_H
#define PACE_COORD_PLAN_MODE_SYNC_H

#include "coord/plan/mode.h"

#endif

/* mode_ps.h: the operations of plan/mode.h for async mode, in which parameter servers hold the
 * state. */
#ifndef PACE_COORD_PLAN_MODE_PS_H
#define PACE_COORD_PLAN_MODE_PS_H

#include "coord/plan/mode.h"

#endif

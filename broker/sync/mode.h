/* mode.h: sync mode, in which every worker applies the sum of each step. */
#ifndef PACE_SYNC_MODE_H
#define PACE_SYNC_MODE_H

#include "broker/context.h"

extern const struct mode_ops sync_mode;

#endif

/* mode.h: sync mode, which is synchronous data parallelism. Each step is one allreduce (step.h),
 * and every worker applies its result. */
#ifndef PACE_BROKER_SYNC_MODE_H
#define PACE_BROKER_SYNC_MODE_H

#include "broker/context.h"

extern const struct mode_ops sync_mode;

/* Advances the sums, and takes those that are complete. */
void sync_take_results(struct broker *broker);

#endif

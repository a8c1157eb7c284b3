/* reduce_pool.h: the sum inside a node over shared memory, spread over the cores. The workers are
 * asleep while they wait for it, so the cores are free. */
#ifndef PACE_BROKER_IO_REDUCE_POOL_H
#define PACE_BROKER_IO_REDUCE_POOL_H

#include "common/tensor/reduce.h"

/* Uses the caller's thread and up to `threads - 1` more, which sleep between sums. */
struct reducer *reduce_pool_new(unsigned threads);
void reduce_pool_free(struct reducer *reducer);

#endif

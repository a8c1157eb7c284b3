/* reduce_pool.h: the thread pool that sums contributions in shared memory. The workers sleep while
 * they wait for the sum, so the cores are free. */
#ifndef PACE_BROKER_IO_REDUCE_POOL_H
#define PACE_BROKER_IO_REDUCE_POOL_H

#include "common/tensor/reduce.h"

/* Uses the caller's thread and up to `threads - 1` more, which sleep between sums. */
struct reducer *reduce_pool_new(unsigned threads);

void reduce_pool_free(struct reducer *reducer);

#endif

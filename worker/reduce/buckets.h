/* buckets.h: overlaps a GPU's communication with its backward pass.
 *
 * The host runs ahead of the GPU, so it has often launched a whole pass while the GPU is still
 * early in it. The gradients' bytes are cut into buckets, each with a mark of the device behind the
 * last kernel that writes to it. A bucket's sum or copy then waits only for that mark.
 *
 * So nothing is sent before the program has handed in its last gradient, and NCCL never waits for a
 * peer while the program runs. */
#ifndef PACE_WORKER_REDUCE_BUCKETS_H
#define PACE_WORKER_REDUCE_BUCKETS_H

#include "common/tensor/spec.h"
#include "gpu/device.h"

/* Marks 0 and up are the buckets'. The next is behind a worker's last pass of a step. */
enum { MOST_BUCKETS = 4, MARK_OF_PASSES = MOST_BUCKETS };

/* They depend only on the layout, so all ranks have the same. Zeroed for none. */
struct buckets {
    uint32_t count;
    uint64_t size, end; /* They cover a contribution's floats from 0 to `end`. */
};

struct buckets buckets_for(const struct spec *spec, const uint64_t *offsets);

/* The marks of those that have any of these bytes. */
uint32_t buckets_touched(struct buckets buckets, uint64_t offset, uint64_t size);

/* The marks behind which these bytes are final, or 0 if that takes the whole pass. */
static inline uint32_t buckets_awaited(struct buckets buckets, uint64_t offset, uint64_t size)
{
    return offset + size > buckets.end ? 0 : buckets_touched(buckets, offset, size);
}

#endif

#include "worker/reduce/buckets.h"

/* A smaller sum is mostly latency. */
#define LEAST_BUCKET (4 * MIB)

_Static_assert(MARK_OF_PASSES < (int)DEVICE_MARKS, "the device has a mark for each");

struct buckets buckets_for(const struct spec *spec, const uint64_t *offsets)
{
    uint64_t end = 0;
    for (uint32_t i = 0; i < spec->segments_count; i++) {
        const struct segment *segment = &spec->segments[i];
        if (segment->role == ROLE_GRADIENT && dtype_wide(segment->dtype) == DTYPE_F32)
            end = max_u64(end, offsets[i] + segment_dense_size(segment));
    }
    uint64_t count = min_u64(end / LEAST_BUCKET, MOST_BUCKETS);
    /* Only the first buffer has marks, and a stream has two. */
    if (count < 2 || spec->stream)
        return (struct buckets){0};
    return (struct buckets){(uint32_t)count, round_up(divide_up(end, count), REGION_ALIGNMENT),
                            end};
}

uint32_t buckets_touched(struct buckets buckets, uint64_t offset, uint64_t size)
{
    if (size == 0 || offset >= buckets.end)
        return 0;
    uint64_t last = (min_u64(offset + size, buckets.end) - 1) / buckets.size;
    return (UINT32_C(2) << last) - (UINT32_C(1) << offset / buckets.size);
}

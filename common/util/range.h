/* range.h: ranges of slots, and the one binary tree over them that exact mode adds along.
 *
 * A subtree is an aligned range whose length is a power of two, cut off at the last slot:
 *
 *     [0,6) = [0,4) + [4,6)      [0,4) = [0,2) + [2,4)      [4,6) = [4,5) + [5,6) */
#ifndef PACE_COMMON_UTIL_RANGE_H
#define PACE_COMMON_UTIL_RANGE_H

#include "common/util/util.h"

struct range {
    uint32_t begin, end;
};

static inline uint32_t range_length(struct range range)
{
    return range.end > range.begin ? range.end - range.begin : 0;
}

static inline bool ranges_equal(struct range a, struct range b)
{
    return a.begin == b.begin && a.end == b.end;
}

static inline bool range_contains(struct range outer, struct range inner)
{
    return outer.begin <= inner.begin && inner.begin < inner.end && inner.end <= outer.end;
}

static inline bool ranges_overlap(struct range a, struct range b)
{
    return a.begin < b.end && b.begin < a.end;
}

/* The largest subtree that starts `range` and stays inside it. */
static inline struct range range_first_subtree(struct range range, uint32_t slots)
{
    uint32_t size = 1;
    while (size < slots && range.begin % (2 * size) == 0 &&
           min_u64(range.begin + 2 * size, slots) <= range.end)
        size *= 2;
    return (struct range){range.begin, (uint32_t)min_u64(range.begin + size, slots)};
}

static inline bool range_is_subtree(struct range range, uint32_t slots)
{
    return range_first_subtree(range, slots).end == range.end;
}

/* Whether two subtrees are the two halves of a larger one. */
static inline bool ranges_are_siblings(struct range left, struct range right, uint32_t slots)
{
    return left.end == right.begin &&
           range_is_subtree((struct range){left.begin, right.end}, slots);
}

#endif

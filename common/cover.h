/* cover.h: runs of slots, and the one binary tree over them that exact mode adds along.
 *
 * A subtree is an aligned run whose length is a power of two, cut off at the last slot:
 *
 *     [0,6) = [0,4) + [4,6)      [0,4) = [0,2) + [2,4)      [4,6) = [4,5) + [5,6) */
#ifndef PACE_COVER_H
#define PACE_COVER_H

#include "common/base.h"

struct cover {
    uint32_t begin, end;
};

static inline uint32_t cover_length(struct cover cover)
{
    return cover.end > cover.begin ? cover.end - cover.begin : 0;
}

static inline bool covers_equal(struct cover a, struct cover b)
{
    return a.begin == b.begin && a.end == b.end;
}

static inline bool cover_contains(struct cover outer, struct cover inner)
{
    return outer.begin <= inner.begin && inner.begin < inner.end && inner.end <= outer.end;
}

static inline bool covers_overlap(struct cover a, struct cover b)
{
    return a.begin < b.end && b.begin < a.end;
}

/* The largest subtree that starts `cover` and stays inside it. */
static inline struct cover cover_first_subtree(struct cover cover, uint32_t slots)
{
    uint32_t size = 1;
    while (size < slots && cover.begin % (2 * size) == 0 &&
           min_u64(cover.begin + 2 * size, slots) <= cover.end)
        size *= 2;
    return (struct cover){cover.begin, (uint32_t)min_u64(cover.begin + size, slots)};
}

static inline bool cover_is_subtree(struct cover cover, uint32_t slots)
{
    return cover_first_subtree(cover, slots).end == cover.end;
}

/* Whether two subtrees are the two halves of a larger one. */
static inline bool covers_are_siblings(struct cover left, struct cover right, uint32_t slots)
{
    return left.end == right.begin &&
           cover_is_subtree((struct cover){left.begin, right.end}, slots);
}

#endif

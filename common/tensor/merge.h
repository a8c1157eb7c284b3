/* merge.h: the layout of a merge, which is what nodes sum after their local steps.
 *
 * It is that of a contribution to another spec. Each bound segment has how far the node has moved
 * it from the shared values, which for weights and averages is multiplied by the node's samples.
 * One more segment, the header, has integers of which the merge takes the largest. */
#ifndef PACE_COMMON_TENSOR_MERGE_H
#define PACE_COMMON_TENSOR_MERGE_H

#include "common/tensor/spec.h"

/* A node that has no steps to merge gives the lowest integer for each. */
enum merge_header {
    MERGE_FROM,     /* The step of the last merge. */
    MERGE_TO,       /* The step that the node has reached. */
    MERGE_OVERLAPS, /* 1 if the node goes on training meanwhile. */
    MERGE_EDITED,   /* 1 if the program has changed weights other than by training. */
    /* The plan's settings, so that a worker which replays the merge needs no plan. The last two are
     * the bits of doubles. */
    MERGE_LARGEST_PASS,
    MERGE_FIXED_PASSES,
    MERGE_OUTER_LR,
    MERGE_OUTER_MOMENTUM,
    MERGE_DONE, /* From here, for each slot, the steps since the last merge in which it counted. */
};

struct merge_layout {
    struct spec spec; /* Its last segment is the header. */
    uint64_t *offsets;
    uint64_t header_offset, footer_offset;
    struct table table;
};

/* Borrows the spec's names and shapes. False without memory. Clear it either way. */
bool merge_layout_init(struct merge_layout *layout, const struct spec *spec);
void merge_layout_clear(struct merge_layout *layout);

/* For so many steps after a merge has begun, a node may go on without its result. */
static inline uint32_t merge_overlap_steps(uint32_t local_steps)
{
    return local_steps < 4 ? 0 : local_steps / 2;
}

/* A change of plan may merge a round together with the steps that overlapped its merge. */
static inline uint64_t merge_most_steps(uint32_t local_steps)
{
    return 2 * (uint64_t)local_steps;
}

#endif

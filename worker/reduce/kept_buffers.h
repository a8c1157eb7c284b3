/* kept_buffers.h: a copy of the program's buffers, such as BatchNorm's statistics, from the start
 * of a step. Every pass starts from those values, and adds the buffers that it has changed.
 *
 * On a GPU, kernels find which have changed, so the host never waits for them. */
#ifndef PACE_WORKER_REDUCE_KEPT_BUFFERS_H
#define PACE_WORKER_REDUCE_KEPT_BUFFERS_H

#include "worker/reduce/contribution.h"

/* Zeroed when empty. */
struct kept_buffers {
    uint32_t count;
    uint32_t *segments;
    bool on_gpu;
    /* The number 1, and then for each buffer a mark and its values. */
    struct buffer *memory;
    uint64_t *offsets; /* Of the marks. */
    uint64_t stamp;    /* Counts the comparisons on a GPU. */
};

/* None of the tensors is NULL, here and below. False without memory. */
bool kept_buffers_take(struct kept_buffers *kept, const struct layout *layout,
                       struct tensors tensors);

/* Whether these are the segments that were kept, in the same kind of memory. */
bool kept_buffers_match(const struct kept_buffers *kept, struct tensors tensors);

/* Adds those that differ from the copy to the open pass. */
void kept_buffers_add_changes(struct kept_buffers *kept, struct accumulator *accumulator,
                              struct tensors tensors);

void kept_buffers_restore(const struct kept_buffers *kept, const struct layout *layout,
                          struct tensors tensors);
void kept_buffers_clear(struct kept_buffers *kept);

#endif

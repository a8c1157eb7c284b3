/* reduction.h: one rank's part in summing a node's contributions with NCCL.
 *
 * NCCL sums in place, since a GPU's memory is worth more than the pass that an abort then costs.
 * Its order of addition varies, so in exact mode it only moves bytes: each rank gathers one slice
 * of every contribution, adds those along the tree, and all-gathers the sums. */
#ifndef PACE_WORKER_REDUCE_REDUCTION_H
#define PACE_WORKER_REDUCE_REDUCTION_H

#include "common/proto/nccl.h"
#include "worker/reduce/contribution.h"

/* Zeroed when idle. */
struct reduction {
    enum {
        REDUCTION_IDLE,
        REDUCTION_UPLOADED,
        REDUCTION_GATHERING,
        REDUCTION_SPREADING,
        REDUCTION_DONE
    } stage;
    const struct layout *layout;
    uint32_t rank, size;
    uint64_t bf16_bytes;         /* This many leading bytes are added as bfloat16. */
    struct contribution *sums;   /* In the order of their slots. They have no rows. */
    struct reduce_input *slices; /* These hold references. */
    uint32_t slices_count;
    struct bytes calls;
};

/* Whether an untrusted order is consistent, and names each of this rank's parts. */
bool reduction_is_possible(const struct reduce *order, const struct contribution *parts,
                           uint32_t rank, uint32_t size, uint32_t slots, bool exact);

/* Set `layout`, `rank` and `size` first. */
enum nccl_status reduction_start(struct reduction *reduction, const struct reduce *order,
                                 const struct contribution *parts, bool exact);

/* Likewise, for a result on the host. The first uploads this rank's slice into `place`, or into a
 * buffer of its own if that is NULL. The second starts to gather the other ranks' slices. */
void reduction_upload(struct reduction *reduction, struct span result, const struct span *place);
enum nccl_status reduction_start_allgather(struct reduction *reduction);

enum nccl_status reduction_poll(struct reduction *reduction);

static inline bool reduction_is_running(const struct reduction *reduction)
{
    return reduction->stage == REDUCTION_GATHERING || reduction->stage == REDUCTION_SPREADING;
}

/* Do not call it while NCCL may still be using the buffers. */
void reduction_clear(struct reduction *reduction);

#endif

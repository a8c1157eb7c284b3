/* nccl.h: what a broker and its workers on GPUs tell each other about NCCL.
 *
 * A NCCL communicator is the node's slot holders, with one communicator. Crews are numbered from 1.
 *
 *     forming     NCCL_INIT to rank 0, which says NAMED; NCCL_INIT to the rest, which say JOINING;
 *                 each says JOINED
 *     a step      each worker OFFERs; REDUCE to all; each says REDUCED; and then either
 *                 a RESULT that stays on the GPUs, or COPY_TO_HOST, which is answered with Host
 * chunks any time    NCCL_ABORT: each says ABORTING and ABORTED, and CONTRIBUTEs what it had
 * offered
 *
 * A rank that aborts can leave garbage with the others, and no error. So a sum counts only once
 * every rank has said REDUCED, which none does after an abort. */
#ifndef PACE_COMMON_PROTO_NCCL_H
#define PACE_COMMON_PROTO_NCCL_H

#include "common/proto/control.h"

struct nccl_init {
    uint32_t nccl_comm, rank, size;
    const uint8_t *id; /* None for rank 0, which makes it. */
    uint32_t id_count;
};

struct nccl_part {
    struct range slots;
    uint32_t rank;
};

/* Every rank is to have the node's sum: in exact mode, one for each of its whole subtrees. */
struct reduce {
    uint32_t nccl_comm;
    struct nccl_part *parts; /* In the order of their slots. */
    uint32_t parts_count;
};

/* Asks for every `stride`th chunk of each of those sums, from `first`. */
struct copy_to_host {
    uint64_t chunk_size;
    uint32_t first, stride;
};

struct host_chunk {
    struct state_version state;
    uint32_t plan;
    struct range slots;
    uint32_t index;
};

struct nccl_abort {
    uint32_t nccl_comm;
};

enum nccl_event_kind {
    NCCL_COMM_NAMED,
    NCCL_COMM_JOINING,
    NCCL_COMM_JOINED,
    NCCL_COMM_REDUCED,
    NCCL_COMM_FAILED,
    NCCL_COMM_FATAL, /* No NCCL communicator with this process will work. */
    NCCL_COMM_ABORTING,
    NCCL_COMM_ABORTED,
    NCCL_COMM_UNPINNED, /* From any worker on a GPU, once: its copies are slower than they should
                           be. */
};

struct nccl_event {
    uint32_t nccl_comm;
    enum nccl_event_kind kind;
    const char *problem;
    const uint8_t *id;
    uint32_t id_count;
};

/* Contributions' worth of memory that a worker keeps on its GPU: its own, and the sum. In exact
 * mode, the most subtrees that a run of slots can have, and one for the slot that is being
 * computed. */
static inline uint32_t nccl_buffers(uint32_t slots, bool exact)
{
    uint32_t levels = 0;
    while (exact && UINT64_C(1) << levels < slots)
        levels++;
    return levels < 2 ? 2 : 2 * levels - 1;
}

extern const struct schema nccl_init_schema, reduce_schema, copy_to_host_schema, host_chunk_schema,
    nccl_abort_schema, nccl_event_schema;

#endif

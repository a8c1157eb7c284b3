/* nccl.h: the messages by which a broker drives NCCL among its workers on GPUs.
 *
 * A node's slot holders share one NCCL communicator. Communicators are numbered from 1.
 *
 *     forming   NCCL_INIT to rank 0, which says NAMED; NCCL_INIT to the rest, which say JOINING;
 *               each says JOINED
 *     a step    each worker sends NCCL_READY; REDUCE to all; each says REDUCED; and then either
 *               a RESULT that stays on the GPUs, or COPY_TO_HOST, answered with HOST_CHUNKs
 *     a result  that is large and on the host: UPLOAD to all; each says UPLOADED for its part;
 *               ALLGATHER to all; each says REDUCED; and then a RESULT that is on the GPUs
 *     any time  NCCL_ABORT: each says ABORTING and ABORTED, and CONTRIBUTEs what it had ready,
 *               which it computes again if a sum had begun to overwrite it
 *
 * A worker is ready once it has launched its passes, and says COMPUTED when its GPU has run them.
 * Until then it alone is late, although the others may be waiting inside NCCL.
 *
 * A rank that aborts can leave garbage with the others, and no error. So a sum counts only once
 * every rank has said REDUCED, which none does after an abort. */
#ifndef PACE_COMMON_PROTO_NCCL_H
#define PACE_COMMON_PROTO_NCCL_H

#include "common/proto/control.h"

struct nccl_init {
    uint32_t nccl_comm, rank, size;
    const uint8_t *id; /* NCCL's unique id. Rank 0 gets none, because it makes the id. */
    uint32_t id_count;
};

struct nccl_part {
    struct range slots;
    uint32_t rank;
};

/* Orders a reduction, after which every rank has the node's sum. In exact mode there is one sum for
 * each whole subtree of the node's slots. */
struct reduce {
    uint32_t nccl_comm;
    struct nccl_part *parts; /* In the order of their slots. */
    uint32_t parts_count;
    bool as_bf16; /* Float32 gradients are rounded to bfloat16, and added as such. */
};

/* Asks for every `stride`th chunk of each of those sums, starting at `first`, in an order that all
 * ranks share. */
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

struct nccl_order {
    uint32_t nccl_comm;
};

enum nccl_event_kind {
    NCCL_COMM_NAMED,
    NCCL_COMM_JOINING,
    NCCL_COMM_JOINED,
    NCCL_COMM_COMPUTED,
    NCCL_COMM_UPLOADED,
    NCCL_COMM_REDUCED,
    NCCL_COMM_FAILED,
    NCCL_COMM_FATAL, /* No NCCL communicator with this process will work. */
    NCCL_COMM_ABORTING,
    NCCL_COMM_ABORTED,
    NCCL_COMM_UNPINNED, /* Sent once by a worker that cannot pin memory, so its copies are slow. */
};

struct nccl_event {
    uint32_t nccl_comm;
    enum nccl_event_kind kind;
    const char *problem;
    const uint8_t *id;
    uint32_t id_count;
};

/* How many contribution-sized buffers a worker keeps on its GPU. Usually one, in which NCCL sums in
 * place. Exact mode needs one for each subtree that a range of slots can have, and one for the slot
 * that is being computed. */
static inline uint32_t nccl_buffers(uint32_t slots, bool exact)
{
    uint32_t levels = 0;
    while (exact && UINT64_C(1) << levels < slots)
        levels++;
    return !exact ? 1 : levels < 2 ? 2 : 2 * levels - 1;
}

/* A stream's batch cannot be asked for again after an abort, so its sum takes a second buffer. */
static inline bool nccl_sums_in_place(const struct spec *spec, bool exact)
{
    return !exact && !spec->stream;
}

extern const struct schema nccl_init_schema, reduce_schema, copy_to_host_schema, host_chunk_schema,
    nccl_order_schema, nccl_event_schema;

#endif

/* crew.h: what a broker and its workers on GPUs tell each other about NCCL.
 *
 * A crew is the node's slot holders, with one communicator. Crews are numbered from 1.
 *
 *     forming     ENLIST to rank 0, which says NAMED; ENLIST to the rest, which say JOINING;
 *                 each says JOINED
 *     a step      each worker OFFERs; REDUCE to all; each says REDUCED; and then either
 *                 a RESULT that stays on the GPUs, or UNLOAD, which is answered with PORTIONs
 *     any time    DISBAND: each says ABORTING and ABORTED, and CONTRIBUTEs what it had offered
 *
 * A rank that aborts can leave garbage with the others, and no error. So a sum counts only once
 * every rank has said REDUCED, which none does after an abort. */
#ifndef PACE_CREW_H
#define PACE_CREW_H

#include "common/control.h"

struct enlist {
    uint32_t crew, rank, size;
    const uint8_t *id; /* None for rank 0, which makes it. */
    uint32_t id_count;
};

struct crew_part {
    struct cover slots;
    uint32_t rank;
};

/* Every rank is to have the node's sum: in exact mode, one for each of its whole subtrees. */
struct reduce {
    uint32_t crew;
    struct crew_part *parts; /* In the order of their slots. */
    uint32_t parts_count;
};

/* Asks for every `stride`th chunk of each of those sums, from `first`. */
struct unload {
    uint64_t chunk_size;
    uint32_t first, stride;
};

struct portion {
    struct state_name state;
    uint32_t plan;
    struct cover slots;
    uint32_t index;
};

struct disband {
    uint32_t crew;
};

enum crew_news_kind {
    CREW_NAMED,
    CREW_JOINING,
    CREW_JOINED,
    CREW_REDUCED,
    CREW_FAILED,
    CREW_HOPELESS, /* No crew with this process will work. */
    CREW_ABORTING,
    CREW_ABORTED,
    CREW_UNPINNED, /* From any worker on a GPU, once: its copies are slower than they should be. */
};

struct crew_news {
    uint32_t crew;
    enum crew_news_kind kind;
    const char *problem;
    const uint8_t *id;
    uint32_t id_count;
};

/* Contributions' worth of memory that a worker keeps on its GPU: its own, and the sum. In exact
 * mode, the most subtrees that a run of slots can have, and one for the slot that is being
 * computed. */
static inline uint32_t crew_buffers(uint32_t slots, bool exact)
{
    uint32_t levels = 0;
    while (exact && UINT64_C(1) << levels < slots)
        levels++;
    return levels < 2 ? 2 : 2 * levels - 1;
}

extern const struct schema enlist_schema, reduce_schema, unload_schema, portion_schema,
    disband_schema, crew_news_schema;

#endif

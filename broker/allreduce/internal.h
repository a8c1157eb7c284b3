/* internal.h: what the files of the allreduce share. allreduce.c keeps track of allreduces and
 * takes in what peers send; progress.c adds up and sends. */
#ifndef PACE_BROKER_ALLREDUCE_INTERNAL_H
#define PACE_BROKER_ALLREDUCE_INTERNAL_H

#include "broker/allreduce/allreduce.h"

struct chunk_state {
    struct reduce_input *parts; /* From other nodes, at the owner. These hold references. */
    uint32_t parts_count;
    uint32_t covered;     /* Slots in the parts. */
    bool summed;          /* Its sum is here. */
    bool ready, complete; /* It is in that list. */
    struct span sum;      /* As it travels, if it is a chunk of rows or has been rounded here. */
};

struct held_input {
    struct input input;   /* Its spans hold references. */
    struct span *chunks;  /* In place of its data, if it was promised. So do these. */
    uint64_t *sent_early; /* Only of a draft: the final bytes in each dense chunk. */
};

/* Chunks, in the order in which they came to be there. It has room for all. */
struct chunk_list {
    uint32_t *indices;
    uint32_t count;
};

/* How far one member has been served from `ready` and from `complete`, or UINT32_MAX for never. */
struct cursor {
    uint32_t part, sum;
};

/* Chunk i belongs to owner i % owners. After the dense chunks comes one chunk of rows for each
 * owner, if the table has rows. */
struct allreduce {
    uint64_t sequence;
    struct message *early; /* What arrived before the table was known. */

    struct table table;
    uint64_t shape, size, chunk_size;
    uint32_t dense_chunks;
    struct chunk_state *chunks; /* NULL until the table is known. */
    uint32_t chunks_count;
    struct cursor *cursors;

    struct held_input *inputs;
    uint32_t inputs_count;
    uint32_t covered; /* Slots in the inputs. */
    uint32_t attempt;
    struct chunk_list ready;    /* Our inputs have them. */
    struct chunk_list complete; /* We own them, and have all their parts. */
    uint32_t reduced;           /* Of those. */
    uint32_t missing;           /* Chunks whose sum is not here. */
    struct span data, rows;
    bool finished, taken;
    struct allreduce *prev, *next;
};

struct participant {
    struct comm_member member;
    uint32_t first_chunk;   /* Its place among the owners, or UINT32_MAX. */
    uint64_t low_watermark; /* As last heard. */
};

struct comm {
    uint64_t id;
    struct participant *participants;
    uint32_t participants_count;
    struct participant *self;
    uint32_t owners, slots;
    bool exact;
    struct table table; /* Its regions are NULL unless every allreduce has the same. */
    struct comm_resources resources;
    uint64_t low_watermark;       /* Every earlier allreduce is finished or given up. */
    struct allreduce *allreduces; /* In order. */
    char *failure;
    bool of_group;
};

/* How many allreduces a receive only member may fall behind before it and the others give them up.
 */
enum { RECEIVE_ONLY_LAG = 4 };

static inline bool participant_is_receive_only(const struct participant *participant)
{
    return range_length(participant->member.slots) == 0;
}

/* The bytes of dense chunk `index` within a whole contribution. */
static inline struct span chunk_of(const struct allreduce *allreduce, struct span whole,
                                   uint32_t index)
{
    uint64_t offset = index * allreduce->chunk_size;
    return span_slice(whole, offset, min_u64(allreduce->chunk_size, allreduce->size - offset));
}

void comm_fail(struct comm *comm, const char *reason);
void comm_drop(struct comm *comm, struct allreduce *allreduce);
void chunk_drop_parts(struct chunk_state *chunk);
bool comm_take_scratch(struct comm *comm, uint64_t size, struct span *span); /* Or fails. */

/* With a shape, if `table` has regions. NULL if it is over or too far ahead, or on failure. */
struct allreduce *allreduce_open(struct comm *comm, uint64_t sequence, const struct table *table);
void allreduce_take_early(struct comm *comm, struct allreduce *allreduce);
void allreduce_restart(const struct comm *comm, struct allreduce *allreduce, uint32_t attempt);

/* Puts a chunk on the lists on which it has come to belong. */
void allreduce_review(const struct comm *comm, struct allreduce *allreduce, uint32_t index);
void allreduce_review_all(const struct comm *comm, struct allreduce *allreduce);

/* inputs.c */
bool inputs_have(const struct comm *comm, const struct allreduce *allreduce, uint32_t index);
void inputs_drop(struct allreduce *allreduce);

/* bf16.c. What is rounded holds a reference. */
bool bf16_applies(const struct comm *comm, const struct allreduce *allreduce, uint32_t index);
bool bf16_fits(const struct allreduce *allreduce, uint32_t index, struct span data);
bool bf16_encode(struct comm *comm, const struct allreduce *allreduce, uint32_t index,
                 struct span chunk, struct span *rounded);
void bf16_decode(const struct allreduce *allreduce, uint32_t index, struct span rounded,
                 struct span chunk);

#endif

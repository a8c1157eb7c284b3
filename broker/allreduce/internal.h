/* internal.h: what the files of the allreduce share. allreduce.c tracks the allreduces and takes in
 * peers' chunks, inputs.c holds the local inputs, progress.c reduces and sends, and rounding.c
 * compresses. */
#ifndef PACE_BROKER_ALLREDUCE_INTERNAL_H
#define PACE_BROKER_ALLREDUCE_INTERNAL_H

#include "broker/allreduce/allreduce.h"

struct chunk_state {
    struct reduce_input *parts; /* The other nodes' parts, at the owner. They hold references. */
    uint32_t parts_count;
    uint32_t covered;     /* Slots in the parts. */
    bool summed;          /* Its sum is here. */
    bool ready, complete; /* The chunk is in the allreduce's list of that name. */
    struct span sum;      /* The sum as it is sent, if it is a chunk of rows or was rounded here. */
};

struct held_input {
    struct input input; /* Its spans hold references. */
    /* An announced input has these in place of its data. They hold references. */
    struct span *chunks;
    uint64_t *sent_early; /* For an early send, the count of final bytes in each dense chunk. */
};

/* Indices of chunks, in the order in which they were added. It has room for all. */
struct chunk_list {
    uint32_t *indices;
    uint32_t count;
};

/* How far `ready` and `complete` have been sent to one member. UINT32_MAX if it gets none. A loss
 * rewinds the cursor to 0. */
struct cursor {
    uint32_t part, sum;
};

/* Chunk i belongs to owner i % owners. After the dense chunks comes one chunk of rows for each
 * owner, if the table has rows. */
struct allreduce {
    uint64_t sequence;
    struct message *deferred; /* Chunks that arrived before the table was known. */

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
    struct chunk_list ready;    /* Chunks that all local inputs have. */
    struct chunk_list complete; /* Chunks that we own, and of which we have every part. */
    uint32_t reduced;           /* How many of `complete` have been reduced. */
    uint32_t missing;           /* Chunks whose sum is not here. */
    struct span data, rows;
    bool finished, taken;
    struct allreduce *prev, *next;
};

struct participant {
    struct comm_member member;
    uint32_t first_chunk;   /* Its index among the owners, or UINT32_MAX. */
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
    uint64_t low_watermark; /* Every earlier allreduce is finished or given up. */
    uint64_t announced;
    struct allreduce *allreduces; /* In order of sequence. */
    char *failure;
    bool of_group;
    struct span excess; /* See comm_note_rounding(). */
};

/* A receive-only member that falls this many allreduces behind gives them up, as do the others. */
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

struct participant *comm_find_participant(const struct comm *comm, uint64_t peer); /* Or NULL. */

/* Nothing of this allreduce counts as sent to the participant any more. */
void allreduce_rewind_cursor(const struct comm *comm, struct allreduce *allreduce,
                             const struct participant *participant);

void comm_fail(struct comm *comm, const char *reason);
void comm_drop(struct comm *comm, struct allreduce *allreduce);
void chunk_drop_parts(struct chunk_state *chunk);

/* Fails the comm if there is no memory. */
bool comm_take_scratch(struct comm *comm, uint64_t size, struct span *span);

/* Finds or adds an allreduce, and lays it out if `table` has regions. Returns NULL if it is
 * finished or too far ahead, or if the comm has failed. */
struct allreduce *allreduce_open(struct comm *comm, uint64_t sequence, const struct table *table);

/* Takes the chunks that arrived before the table was known. */
void allreduce_take_deferred(struct comm *comm, struct allreduce *allreduce);

/* Forgets all parts and sums, and begins that attempt. */
void allreduce_restart(const struct comm *comm, struct allreduce *allreduce, uint32_t attempt);

/* These add chunks to `ready` and `complete`, once they qualify. */
void allreduce_review(const struct comm *comm, struct allreduce *allreduce, uint32_t index);
void allreduce_review_all(const struct comm *comm, struct allreduce *allreduce);

/* These are in inputs.c. The first tells whether the local inputs cover the node's slots in a
 * chunk. */
bool inputs_have(const struct comm *comm, const struct allreduce *allreduce, uint32_t index);
void inputs_drop(struct allreduce *allreduce);

/* These are in rounding.c. The span that rounding_encode() gives holds a reference. */
enum wire_type rounding_type(const struct comm *comm, const struct allreduce *allreduce,
                             uint32_t index);
bool rounding_fits(const struct allreduce *allreduce, const struct message *message);
bool rounding_encode(struct comm *comm, const struct allreduce *allreduce, uint32_t index,
                     struct span chunk, struct span *rounded);
void rounding_decode(const struct allreduce *allreduce, uint32_t index, enum wire_type type,
                     struct span rounded, struct span chunk);

#endif

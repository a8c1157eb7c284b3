/* exchange_state.h: what the files of the exchange share. exchange.c keeps track of exchanges and
 * takes in what peers send; exchange_pump.c adds up and sends. */
#ifndef PACE_EXCHANGE_STATE_H
#define PACE_EXCHANGE_STATE_H

#include "broker/exchange.h"

struct chunk_state {
    struct fold_input *parts; /* From other nodes, at the owner. These hold references. */
    uint32_t parts_count;
    uint32_t covered;     /* Slots in the parts. */
    bool summed;          /* Its sum is here. */
    bool ready, complete; /* It is in that list. */
    struct span sum;      /* As it travels, if it is a chunk of rows or has been rounded here. */
};

struct held_input {
    struct input input;  /* Its spans hold references. */
    struct span *chunks; /* In place of its data, if it was promised. So do these. */
    uint64_t *drafted;   /* Only of a draft: the final bytes in each dense chunk. */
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
struct exchange {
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
    uint32_t folded;            /* Of those. */
    uint32_t missing;           /* Chunks whose sum is not here. */
    struct span data, rows;
    bool finished, taken;
    struct exchange *prev, *next;
};

struct seat {
    struct group_member member;
    uint32_t first_chunk; /* Its place among the owners, or UINT32_MAX. */
    uint64_t floor;       /* As last heard. */
};

struct group {
    uint64_t id;
    struct seat *seats;
    uint32_t seats_count;
    struct seat *self;
    uint32_t owners, slots;
    bool exact;
    struct table table; /* Its lanes are NULL unless every exchange has the same. */
    struct exchange_seams seams;
    uint64_t floor;             /* Every earlier exchange is finished or given up. */
    struct exchange *exchanges; /* In order. */
    char *failure;
};

/* How many exchanges a passive member may fall behind before it and the others give them up. */
enum { PASSIVE_LAG = 4 };

static inline bool seat_is_passive(const struct seat *seat)
{
    return cover_length(seat->member.slots) == 0;
}

/* The bytes of dense chunk `index` within a whole contribution. */
static inline struct span chunk_of(const struct exchange *exchange, struct span whole,
                                   uint32_t index)
{
    uint64_t offset = index * exchange->chunk_size;
    return span_slice(whole, offset, min_u64(exchange->chunk_size, exchange->size - offset));
}

void group_fail(struct group *group, const char *reason);
void group_drop(struct group *group, struct exchange *exchange);
void chunk_drop_parts(struct chunk_state *chunk);
bool group_take_scratch(struct group *group, uint64_t size, struct span *span); /* Or fails. */

/* With a shape, if `table` has lanes. NULL if it is over or too far ahead, or on failure. */
struct exchange *exchange_open(struct group *group, uint64_t sequence, const struct table *table);
void exchange_take_early(struct group *group, struct exchange *exchange);
void exchange_restart(const struct group *group, struct exchange *exchange, uint32_t attempt);

/* Puts a chunk on the lists on which it has come to belong. */
void exchange_review(const struct group *group, struct exchange *exchange, uint32_t index);
void exchange_review_all(const struct group *group, struct exchange *exchange);

/* exchange_inputs.c */
bool inputs_have(const struct group *group, const struct exchange *exchange, uint32_t index);
void inputs_drop(struct exchange *exchange);

/* exchange_wire.c. What is rounded holds a reference. */
bool wire_rounds(const struct group *group, const struct exchange *exchange, uint32_t index);
bool wire_is_rounded(const struct exchange *exchange, uint32_t index, struct span data);
bool wire_round(struct group *group, const struct exchange *exchange, uint32_t index,
                struct span chunk, struct span *rounded);
void wire_restore(const struct exchange *exchange, uint32_t index, struct span rounded,
                  struct span chunk);

#endif

/* sparse_rows.h: sparse gradients, as lists of rows.
 *
 * A list of rows is a run of records, each a `struct row` and then its values, in strictly rising
 * order of (segment, index). A list may sit at any address.
 *
 * The bytes that a pass adds to a gathered segment are a row too, of the type U8 and of any size.
 * Its index is the pass's first slot, so it is never added to another. */
#ifndef PACE_COMMON_TENSOR_SPARSE_ROWS_H
#define PACE_COMMON_TENSOR_SPARSE_ROWS_H

#include "common/mem/pool.h"
#include "common/tensor/reduce.h"

struct row {
    uint64_t index;
    uint32_t segment;
    uint32_t dtype; /* F32, F64 or U8. */
    uint64_t size;  /* Of the values, in bytes. */
};

struct row_reader {
    const uint8_t *at; /* The next record. */
    size_t left;
    struct row row;
    const uint8_t *values;
};

struct row_reader rows_read(struct span list);

/* Moves to the next record. False at the end, or at a record that is cut short. */
bool rows_next(struct row_reader *reader);

/* A table's rows lie far apart, so each would wait for memory. A second reader, this many records
 * ahead, asks for them early. */
enum { ROWS_AHEAD = 8 };

struct row_reader rows_read_ahead(struct span list);

static inline void row_prefetch(const uint8_t *bytes, uint64_t size)
{
    /* The processor finds the rest of a long row by itself. */
    for (uint64_t at = 0; at < min_u64(size, 512) + 63; at += 64)
        __builtin_prefetch(bytes + at);
}

int rows_compare(const struct row *a, const struct row *b);
bool rows_are_valid(struct span list);

/* The rows whose index leaves `remainder` when divided by `modulus`. */
struct row_filter {
    uint32_t modulus, remainder;
};

#define ALL_ROWS ((struct row_filter){1, 0})

/* Adds up the chosen rows of valid lists in their arranged order. `out` holds a reference. */
bool rows_reduce(const struct reduce_input *inputs, size_t count, struct row_filter filter,
                 struct pool *pool, struct span *out, struct error *error);

#endif

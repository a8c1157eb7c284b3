/* stripes.h: how async mode partitions a model among its parameter servers.
 *
 * There are always STRIPES stripes of one size. Each has an equal slice of the dense segments, as
 * they lie in a contribution, and of each constant, and every STRIPES-th row of each sparse
 * segment, so that popular rows spread out. Values and moments are in their wide types. In a stripe
 * come:
 *
 *     the values | each segment's count of updates, and the moments | when each row last changed
 *
 * A worker that joins needs the first of these, a checkpoint two, and another server all three. */
#ifndef PACE_COMMON_TENSOR_STRIPES_H
#define PACE_COMMON_TENSOR_STRIPES_H

#include "common/tensor/sparse_rows.h"
#include "common/tensor/spec.h"

/* It divides evenly among 1 to 6, 10, 12, 15, 20 and 30 servers. */
enum { STRIPES = 60 };

/* Sets of stripes have a bit for each. */
#define ALL_STRIPES (((uint64_t)1 << STRIPES) - 1)

static inline uint64_t stripe_bit(uint64_t stripe)
{
    return (uint64_t)1 << stripe;
}

/* The set of stripes in a range, which must end by STRIPES. */
static inline uint64_t stripes_in(struct range range)
{
    return range_length(range) == 0 ? 0 : stripe_bit(range.end) - stripe_bit(range.begin);
}

/* A stripe's rows form a list by when they last changed, so the latest changes are found without a
 * search. Rows count from 1, and entry 0 heads the list. */
struct version_of_row {
    uint64_t changed; /* The commit that last changed it, or 0. */
    uint32_t older, newer;
};

/* Where a segment lies. */
struct spot {
    uint64_t image; /* A dense segment's offset in a contribution. */
    /* Any other segment's place in each stripe. A constant is one row in each. */
    uint64_t values, moments, rows, row_size;
    uint64_t first_row_version;
};

struct striping {
    const struct spec *spec;
    struct spot *spots;
    /* The size of the dense segments, and of one stripe's part of them. */
    uint64_t flat_size, slice;
    uint64_t counts, dense_moments, row_versions,
        /* Offsets in a stripe. Its second part starts at `counts`, and its third at
         * `row_versions`. */
        size;
    uint64_t row_versions_count;
    uint64_t all_rows_size; /* The size of a list that has every row. */
};

/* Borrows a checked spec. False without memory. */
bool striping_init(struct striping *striping, const struct spec *spec);
void striping_clear(struct striping *striping);

/* The bytes of a contribution that belong to these stripes. */
struct extent {
    uint64_t offset, size;
};

struct extent striping_extent(const struct striping *striping, struct range stripes);

/* Consecutive elements of a segment in one stripe. A constant's elements are its bytes. */
struct stripe_run {
    uint32_t stripe;
    uint64_t first, count;
    uint64_t values, moments[MAX_MOMENTS];
};

/* A sparse segment has a run for each row, and any other one for each stripe, perhaps empty. */
uint64_t striping_runs(const struct striping *striping, uint32_t segment);
struct stripe_run striping_run(const struct striping *striping, uint32_t segment, uint64_t number);

/* Whether an untrusted record is a row of a sparse segment. */
bool striping_has_row(const struct striping *striping, const struct row *row);

#endif

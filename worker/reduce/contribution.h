/* contribution.h: gradient accumulation. A contribution is the weighted sum of some consecutive
 * slots. This module builds one, and reads segments out of a step's result. */
#ifndef PACE_WORKER_REDUCE_CONTRIBUTION_H
#define PACE_WORKER_REDUCE_CONTRIBUTION_H

#include "common/mem/pool.h"
#include "common/tensor/spec.h"
#include "common/util/codec.h"
#include "worker/reduce/gpu.h"

/* Where each segment lies in a contribution. */
struct layout {
    const struct spec *spec;
    struct table table;
    uint64_t *offsets;
    uint64_t footer_offset, size;
    struct gpu *gpu; /* Where the dense parts are, or NULL for the host. Rows are on the host. */
};

static inline size_t layout_footer_size(const struct layout *layout)
{
    return layout->size - layout->footer_offset;
}

/* Borrows the spec. False without memory. */
bool layout_init(struct layout *layout, const struct spec *spec);
void layout_clear(struct layout *layout);

struct contribution {
    struct range slots;
    struct span data, rows; /* These hold references. */
    uint32_t delivered;     /* The last plan under which it was delivered. It is fixed from then. */
    bool is_nccl_ready;     /* It has been handed to NCCL, which has not summed it yet. */
    /* The number of its early send, while those bytes are still correct, or 0. */
    uint64_t early_send;
    struct contribution *prev, *next;
};

void contribution_free(struct contribution *contribution);

/* Adds `right`, which follows it, to `left`. */
bool contribution_absorb(const struct layout *layout, struct contribution *left,
                         const struct contribution *right, struct pool *pool, struct error *error);

/* Builds one contribution at a time, from consecutive slots. */
struct accumulator {
    const struct layout *layout;
    struct contribution *open;
    double *footer;    /* It is copied into the contribution when that is closed. */
    struct bytes rows; /* Records in the order in which they were added. */
    size_t rows_count;
    uint32_t slot;
    bool weighed; /* The current slot has its weight. */
    double weight;
    bool *added; /* For each segment, whether the current slot has added to it. */
    /* The first segment to which the slot has added an infinity or a NaN. */
    const struct segment *not_finite;
};

/* On a GPU, a value that is not finite is found later, and gpu_await() returns this word. */
static inline uint64_t not_finite_word(uint32_t slot, uint32_t segment)
{
    return (uint64_t)slot << 32 | segment;
}

bool accumulator_init(struct accumulator *accumulator, const struct layout *layout);
void accumulator_clear(struct accumulator *accumulator);

/* Extends the open contribution by `slot`, which must follow it, or opens one. */
bool accumulator_begin_slot(struct accumulator *accumulator, uint32_t slot, struct pool *pool,
                            struct error *error);

void accumulator_weigh(struct accumulator *accumulator, double loss, double weight);
void accumulator_add(struct accumulator *accumulator, uint32_t segment, const void *data);

/* False without memory. */
bool accumulator_add_rows(struct accumulator *accumulator, uint32_t segment, size_t count,
                          const uint64_t *rows, const void *data);

/* Completes the open contribution and gives it to the caller. NULL on failure. */
struct contribution *accumulator_close(struct accumulator *accumulator, struct pool *pool,
                                       struct error *error);
void accumulator_discard(struct accumulator *accumulator);

/* A step's sum. All zero for a discarded step. */
struct totals {
    struct span data, rows;
    struct span footer; /* Always on the host. */
};

/* Whether an untrusted list has only rows that the layout has. */
bool rows_fit(const struct layout *layout, struct span rows);

double totals_footer(struct totals totals, size_t entry);

/* Returns whether the segment was touched. Only a dense one can be read into a GPU. */
bool totals_read(const struct layout *layout, struct totals totals, uint32_t segment, void *data);

/* Returns the number of touched rows. */
size_t totals_read_rows(const struct layout *layout, struct totals totals, uint32_t segment,
                        size_t capacity, uint64_t *rows, void *data);

#endif

/* contribution.h: gradient accumulation. A contribution is the weighted sum of some consecutive
 * slots. This module builds one. */
#ifndef PACE_WORKER_REDUCE_CONTRIBUTION_H
#define PACE_WORKER_REDUCE_CONTRIBUTION_H

#include "common/mem/pool.h"
#include "common/tensor/sparse_rows.h"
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

/* Whether to write there past the cache, which all the segments together would only flush. */
static inline bool layout_streams_to(const struct layout *layout, const void *out)
{
    return layout->size >= 4 * STREAM_FROM && (uintptr_t)out % STREAM_ALIGNMENT == 0;
}

/* Borrows the spec. False without memory. */
bool layout_init(struct layout *layout, const struct spec *spec);
void layout_clear(struct layout *layout);

static inline uint64_t row_elements(const struct segment *segment)
{
    return segment_elements(segment) / segment->shape[0];
}

/* The head of each record of a sparse segment. */
struct row row_of(const struct spec *spec, uint32_t segment, uint64_t index);

/* A table of the program's tensors, for dense segments in rising order. Some may be NULL. */
struct tensors {
    uint32_t count;
    const uint32_t *segments;
    void *const *data;
    bool on_gpu; /* All are, or none. */
};

struct contribution {
    struct range slots;
    struct span data, rows; /* These hold references. */
    uint32_t delivered;     /* The last plan under which it was delivered. It is fixed from then. */
    bool is_nccl_ready;     /* It has been handed to NCCL, which has not summed it yet. */
    bool is_spent;          /* NCCL has begun to overwrite it, so it cannot be handed in again. */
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
    /* It goes into the contribution when that is closed. On a GPU it is added to what kernels have
     * put there. */
    double *footer;
    bool *written;     /* For each segment, whether the open contribution has values for it. */
    struct bytes rows; /* Records in the order in which they were added. */
    size_t rows_count;
    struct range pass;
    uint32_t row; /* Of the pass's gathered bytes. */
    bool weighed; /* The current pass has its weight. */
    double weight;
    bool *added; /* For each segment, whether the current pass has added to it. */
    /* The first segment to which the pass has added an infinity or a NaN. */
    const struct segment *not_finite;
};

/* On a GPU, a value that is not finite is found later, and gpu_await() returns this word. */
static inline uint64_t not_finite_word(struct range pass, uint32_t segment)
{
    return (uint64_t)pass.begin << 44 | (uint64_t)pass.end << 24 | segment;
}

static inline struct range not_finite_pass(uint64_t word)
{
    return (struct range){(uint32_t)(word >> 44), (uint32_t)(word >> 24) & 0xfffff};
}

static inline uint32_t not_finite_segment(uint64_t word)
{
    return (uint32_t)word & 0xffffff;
}

bool accumulator_init(struct accumulator *accumulator, const struct layout *layout);
void accumulator_clear(struct accumulator *accumulator);

/* Extends the open contribution by the slots of a pass, which must follow it, or opens one. */
bool accumulator_begin_pass(struct accumulator *accumulator, struct range pass, struct pool *pool,
                            struct error *error);

/* Begins a further pass that adds no slots to the open contribution. `row` is no slot's number. */
void accumulator_add_pass(struct accumulator *accumulator, struct range pass, uint32_t row);

void accumulator_weigh(struct accumulator *accumulator, double loss, double weight);
void accumulator_add(struct accumulator *accumulator, uint32_t segment, const void *data);

/* The rest of these need a GPU, and take pointers to it. The first adds to the weighted loss. */
void accumulator_add_loss(struct accumulator *accumulator, const double *loss);

/* accumulator_add(), put off until gpu_flush(). */
void accumulator_queue(struct accumulator *accumulator, uint32_t segment, const void *data);

/* Queues what must be flushed before the next function is given that segment. */
void accumulator_prepare(struct accumulator *accumulator, uint32_t segment);

/* Like accumulator_queue(), but it counts only if the GPU finds the stamp at `mark`. `one` points
 * to that number. */
void accumulator_queue_if(struct accumulator *accumulator, uint32_t segment, const void *data,
                          uint64_t *mark, uint64_t stamp, const double *one);

/* False without memory. */
bool accumulator_add_rows(struct accumulator *accumulator, uint32_t segment, size_t count,
                          const uint64_t *rows, const void *data);

/* For a gathered segment, at most once in a pass. False without memory. */
bool accumulator_add_bytes(struct accumulator *accumulator, uint32_t segment, const void *data,
                           size_t size);

/* Completes the open contribution and gives it to the caller. NULL on failure. */
struct contribution *accumulator_close(struct accumulator *accumulator, struct pool *pool,
                                       struct error *error);
void accumulator_discard(struct accumulator *accumulator);

#endif

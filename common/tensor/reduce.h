/* reduce.h: N-way reduction of contributions in a stated order, in one pass over memory. */
#ifndef PACE_COMMON_TENSOR_REDUCE_H
#define PACE_COMMON_TENSOR_REDUCE_H

#include "common/mem/buffer.h"
#include "common/tensor/kernels.h"
#include "common/util/range.h"

/* Consecutive bytes of a contribution that are combined in one way. */
struct region {
    uint64_t size;
    enum dtype dtype;
    enum reduce_op op;
};

/* The layout of a contribution, which is all that the data path knows of it. Each region but the
 * last is a multiple of REGION_ALIGNMENT long. */
struct table {
    struct region *regions;
    uint32_t regions_count;
    bool has_rows; /* Sparse rows come with it; see sparse_rows.h. */
    uint64_t
        roundable_bytes; /* This many leading bytes are float32 sums that may travel rounded. */
};

enum { REGION_ALIGNMENT = 64 };

bool table_is_valid(const struct table *table);
uint64_t table_size(const struct table *table);
uint64_t table_digest(const struct table *table);

/* Inputs are pushed on a stack in turn. After each, the top two are combined `combines` times. */
struct reduce_input {
    struct range range;
    struct span span;
    uint32_t combines;
};

/* The height of the tree over MAX_SLOTS, and one more. */
enum { REDUCE_DEPTH = 18 };

/* Sorts inputs that tile a range of slots, and sets their order of combination: along the tree if
 * `exact`, else from left to right. In exact mode the range and each input must be a subtree. */
void reduce_arrange(struct reduce_input *inputs, size_t count, uint32_t slots, bool exact);

/* `out` and each input hold the same bytes of a contribution, from `offset`. */
struct reduce_task {
    const struct table *table;
    uint64_t offset;
    struct span out;
    const struct reduce_input *inputs;
    size_t inputs_count;
    bool stream; /* The output would not stay in the cache anyway. */
};

/* Computes bytes [begin, end) of the output, in host memory. `begin` is a multiple of
 * REGION_ALIGNMENT. */
void reduce_bytes(const struct reduce_task *task, size_t begin, size_t end);

/* The interface through which a broker sums, on a thread pool or inline. `run` returns when the
 * output is complete. */
struct reducer {
    void (*run)(struct reducer *reducer, const struct reduce_task *task);
    uint64_t busy_us; /* The time spent in `run` so far, if the reducer has a clock. */
};

/* Runs on the caller's thread. */
struct reducer reducer_inline(void);

#endif

/* kernels.h: the arithmetic on a GPU. It gives the bits of common/tensor/kernels.h, but for those
 * of NaNs.
 *
 * Every kernel takes one `struct kernel_call`, and runs on a grid of any size. */
#ifndef PACE_GPU_KERNELS_H
#define PACE_GPU_KERNELS_H

#include "common/tensor/dtype.h"

/* X(constant, the kernel's name) */
#define KERNELS(X)                                                                                 \
    /* out = factor * in, from `dtype` to its wide type. Integers ignore the factor. */            \
    X(KERNEL_WIDEN, pace_widen)                                                                    \
    /* out += factor * in, likewise. Integers take the maximum. */                                 \
    X(KERNEL_ACCUMULATE, pace_accumulate)                                                          \
    /* out = in / factor, from the wide type to `dtype`. */                                        \
    X(KERNEL_NARROW, pace_narrow)                                                                  \
    /* out += in, both of the wide type `dtype`. Integers take the maximum. */                     \
    X(KERNEL_COMBINE, pace_combine)                                                                \
    /* out = word, in elements of 8 bytes. */                                                      \
    X(KERNEL_FILL, pace_fill)                                                                      \
    /* out = in, both of `dtype`. */                                                               \
    X(KERNEL_COPY, pace_copy)                                                                      \
    /* *mark = stamp, if `out` and `in` differ in any bit. Both are of `dtype`, and only read. */  \
    X(KERNEL_COMPARE, pace_compare)                                                                \
    /* Runs the `count` kernel_items at `in`, which have `word` pieces together. */                \
    X(KERNEL_TABLE, pace_table)

#define KERNEL_CONSTANT(constant, name) constant,
enum kernel { KERNELS(KERNEL_CONSTANT) KERNEL_COUNT };

struct kernel_call {
    void *out;
    const void *in;
    uint64_t count;
    enum dtype dtype;
    double factor;
    uint64_t word;
    /* For the first two: is lowered to `word` if `in` has an infinity or a NaN. */
    unsigned long long *not_finite;
    /* In a table, any other kernel with a mark runs only if that holds the stamp. */
    uint64_t *mark;
    uint64_t stamp;
};

/* A table's kernels are cut into pieces of this many elements, which the blocks share out. */
enum { PIECE_ELEMENTS = 8192 };

/* The kernels of one table run in any order, and at once. None is empty. */
struct kernel_item {
    struct kernel_call call;
    enum kernel kernel;
    uint64_t first_piece;
};

#endif

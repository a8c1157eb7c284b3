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
    X(KERNEL_FILL, pace_fill)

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
};

#endif

/* kernels.h: arithmetic over arrays, compiled once for each instruction set.
 *
 * Every set gives the same bits, so nodes with different processors agree. Arrays may sit at any
 * address, as received frames do. `out` may be an input, but must not otherwise overlap one. */
#ifndef PACE_COMMON_TENSOR_KERNELS_H
#define PACE_COMMON_TENSOR_KERNELS_H

#include "common/tensor/dtype.h"
#include "common/tensor/wire.h"

/* Integers wrap around, and a NaN beats any number. For booleans, a sum is "or". */
enum reduce_op {
    REDUCE_SUM,
    REDUCE_MAX,
    REDUCE_MIN,
    REDUCE_PRODUCT,
    REDUCE_AND,
    REDUCE_OR,
    REDUCE_XOR,
    REDUCE_OP_COUNT
};

extern const char *const reduce_op_names[];

typedef void combine_fn(void *out, const void *a, const void *b, size_t count);
typedef void scale_fn(void *out, const void *in, double factor, size_t count);

/* Like scale_fn. It also returns whether all of `in` is finite, which is nearly free in the same
 * pass. */
typedef bool intake_fn(void *out, const void *in, double factor, size_t count);

/* Statistics of some floats, for a fingerprint. The sums mean nothing if the peak is near the
 * largest float. */
struct gauge {
    float signed_sum, absolute_sum;
    uint32_t peak; /* The bits of the largest magnitude. Those of a NaN are the highest. */
};

/* Each of `factors` is added to a float's bits, so it can flip the sign and raise the exponent. */
typedef struct gauge gauge_fn(const void *in, const uint32_t *factors, size_t count);

enum { SCAN_PAGE = 4096, SCAN_PAGES = 16, SCAN_LANES = 8 };

/* One pass over whole pages that hashes, gauges and copies them. Separate passes would each leave
 * the memory idle while they compute, and training is paused meanwhile. */
struct scan {
    const uint8_t *in;
    size_t pages;            /* Up to SCAN_PAGES. */
    bool more_follows;       /* SCAN_PAGES more pages follow, and are prefetched. */
    const uint64_t *keys;    /* A page of random bits. */
    const uint32_t *factors; /* A page of them, as for gauge_fn. NULL unless `in` is float32. */
    /* `copied_pages` are copied past the cache, from near `in` to an aligned address. */
    uint8_t *copy_to;
    const uint8_t *copy_from;
    size_t copied_pages;
};

/* `words` changes with any one word of the page, and `products` also with their order. */
struct page_hash {
    uint64_t words[SCAN_LANES], products[SCAN_LANES];
};

/* Fills in a hash for every page, and a gauge too if there are factors. */
typedef void scan_fn(const struct scan *scan, struct page_hash *hashes, struct gauge *gauges);

enum { MAX_MOMENTS = 2 };

/* With g = sign * gradient + l2 * w, for the values w and the moments m and v: */
enum update_kernel {
    UPDATE_SGD,      /* w -= rate * g */
    UPDATE_MOMENTUM, /* m = keep * m + take * g;  w -= rate * (ahead * g + scale * m) */
    /* m += take * (g - m);  v = keep * v + ahead * g * g;
     * w = shrink * w - rate * m / (scale * sqrt(v) + epsilon) */
    UPDATE_ADAM,
    UPDATE_ADAGRAD, /* m += g * g;  w -= rate * g / (sqrt(m) + epsilon) */
    UPDATE_KERNELS,
};

struct update_factors {
    double sign, l2, rate, keep, take, ahead, scale, shrink, epsilon;
};

/* None may overlap another. */
struct update_arrays {
    void *values, *moments[MAX_MOMENTS];
    const void *gradient;
};

typedef void update_fn(struct update_arrays arrays, const struct update_factors *factors,
                       size_t count);

/* Entries are NULL for types that they do not apply to. */
struct kernels {
    const char *name;
    combine_fn *combine[REDUCE_OP_COUNT][DTYPE_COUNT];
    /* The same, past the cache: for outputs too large to stay in it. `out` must be aligned. */
    combine_fn *stream[REDUCE_OP_COUNT][DTYPE_COUNT];
    /* memcpy() past the cache, to an aligned `out`. */
    void (*stream_copy)(void *out, const void *in, size_t size);
    /* out = factor * in, in the wide type. Integers ignore the factor. */
    intake_fn *widen[DTYPE_COUNT];
    /* out += factor * in, in the wide type. Integers take the maximum. */
    intake_fn *accumulate[DTYPE_COUNT];
    /* out = in / factor, from the wide type. Integers ignore the factor. */
    scale_fn *narrow[DTYPE_COUNT];
    /* `widen` and `narrow` past the cache, to an aligned `out`. */
    intake_fn *stream_widen[DTYPE_COUNT];
    scale_fn *stream_narrow[DTYPE_COUNT];
    /* Between float32 and bfloat16. */
    void (*to_bf16)(void *out, const void *in, size_t count);
    void (*from_bf16)(void *out, const void *in, size_t count);
    /* Between float32 and whole blocks of the integer types. */
    void (*quantise[WIRE_TYPES])(uint8_t *out, const uint8_t *in, size_t blocks);
    void (*dequantise[WIRE_TYPES])(uint8_t *out, const uint8_t *in, size_t blocks);
    gauge_fn *gauge; /* For float32. */
    scan_fn *scan;
    /* Changes with the values and their order, but is no hash: it keeps up with the memory. */
    uint64_t (*checksum)(const void *in, size_t size);
    update_fn *update[UPDATE_KERNELS][DTYPE_F64 + 1];
};

/* An output of this size would only push its own inputs out of the cache. */
#define STREAM_FROM (8 * MIB)

enum { KERNEL_SETS_MAX = 3, STREAM_ALIGNMENT = 64 };

/* The sets that this processor can run, best first. Returns their number. */
size_t kernels_supported(const struct kernels *sets[KERNEL_SETS_MAX]);

const struct kernels *kernels_best(void);

/* out = in / divisor, for one of the four float types. */
void divide_floats(void *out, const void *in, enum dtype dtype, size_t count, double divisor);

/* memcpy() for one part of an output, past the cache if `stream`. memcpy() itself sees only the
 * part, and so would drag a large output through the cache. */
void copy_part(void *out, const void *in, size_t size, bool stream);

#endif

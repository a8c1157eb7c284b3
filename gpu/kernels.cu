/* In the part of CUDA that is also C, so that tests can run them without a GPU. They are compiled
 * without fused multiply-adds, which would change the bits. */
#include "common/tensor/half.h"
#include "gpu/kernels.h"

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define HELPER static __device__
#endif

/* The elements that one thread works on. */
struct walk {
    uint64_t begin, end, stride;
};

#define EACH_INDEX(i) for (uint64_t i = walk.begin; i < walk.end; i += walk.stride)

HELPER struct walk over_grid(struct kernel_call call)
{
    struct walk walk = {(uint64_t)blockIdx.x * blockDim.x + threadIdx.x, call.count,
                        (uint64_t)gridDim.x * blockDim.x};
    return walk;
}

HELPER float load_float(struct kernel_call call, uint64_t i)
{
    if (call.dtype == DTYPE_F32)
        return ((const float *)call.in)[i];
    uint16_t half = ((const uint16_t *)call.in)[i];
    return call.dtype == DTYPE_F16 ? f16_to_float(half) : bf16_to_float(half);
}

HELPER int64_t load_integer(struct kernel_call call, uint64_t i)
{
    switch (call.dtype) {
    case DTYPE_I64:
        return ((const int64_t *)call.in)[i];
    case DTYPE_I32:
        return ((const int32_t *)call.in)[i];
    case DTYPE_I16:
        return ((const int16_t *)call.in)[i];
    case DTYPE_I8:
        return ((const int8_t *)call.in)[i];
    case DTYPE_U32:
        return ((const uint32_t *)call.in)[i];
    case DTYPE_U16:
        return ((const uint16_t *)call.in)[i];
    default:
        return ((const uint8_t *)call.in)[i];
    }
}

HELPER void store_integer(struct kernel_call call, uint64_t i, int64_t value)
{
    if (call.dtype == DTYPE_I64)
        ((int64_t *)call.out)[i] = value;
    else if (call.dtype == DTYPE_I32 || call.dtype == DTYPE_U32)
        ((uint32_t *)call.out)[i] = (uint32_t)value;
    else if (call.dtype == DTYPE_I16 || call.dtype == DTYPE_U16)
        ((uint16_t *)call.out)[i] = (uint16_t)value;
    else
        ((uint8_t *)call.out)[i] = (uint8_t)value;
}

/* Returns whether this thread's part of the input is finite. */
HELPER bool take_in(struct kernel_call call, struct walk walk, bool adds)
{
    bool finite = true;
    if (call.dtype == DTYPE_F64) {
        double *out = (double *)call.out;
        EACH_INDEX (i) {
            double value = ((const double *)call.in)[i];
            finite &= isfinite(value) != 0;
            out[i] = adds ? out[i] + value * call.factor : value * call.factor;
        }
    } else if (call.dtype <= DTYPE_BF16) {
        float *out = (float *)call.out;
        float factor = (float)call.factor;
        EACH_INDEX (i) {
            float value = load_float(call, i);
            finite &= isfinite(value) != 0;
            out[i] = adds ? out[i] + value * factor : value * factor;
        }
    } else {
        int64_t *out = (int64_t *)call.out;
        EACH_INDEX (i) {
            int64_t value = load_integer(call, i);
            out[i] = adds && out[i] > value ? out[i] : value;
        }
    }
    return finite;
}

HELPER void narrow(struct kernel_call call, struct walk walk)
{
    const float *floats = (const float *)call.in;
    float factor = (float)call.factor;
    if (call.dtype == DTYPE_F32) {
        EACH_INDEX (i)
            ((float *)call.out)[i] = floats[i] / factor;
    } else if (call.dtype == DTYPE_F64) {
        EACH_INDEX (i)
            ((double *)call.out)[i] = ((const double *)call.in)[i] / call.factor;
    } else if (call.dtype == DTYPE_F16) {
        EACH_INDEX (i)
            ((uint16_t *)call.out)[i] = f16_from_float(floats[i] / factor);
    } else if (call.dtype == DTYPE_BF16) {
        EACH_INDEX (i)
            ((uint16_t *)call.out)[i] = bf16_from_float(floats[i] / factor);
    } else {
        EACH_INDEX (i)
            store_integer(call, i, ((const int64_t *)call.in)[i]);
    }
}

HELPER void combine(struct kernel_call call, struct walk walk)
{
    if (call.dtype == DTYPE_F32) {
        EACH_INDEX (i)
            ((float *)call.out)[i] += ((const float *)call.in)[i];
    } else if (call.dtype == DTYPE_F64) {
        EACH_INDEX (i)
            ((double *)call.out)[i] += ((const double *)call.in)[i];
    } else {
        take_in(call, walk, true);
    }
}

HELPER unsigned width_of(enum dtype dtype)
{
    if (dtype == DTYPE_F64 || dtype == DTYPE_I64)
        return 8;
    if (dtype == DTYPE_F32 || dtype == DTYPE_I32 || dtype == DTYPE_U32)
        return 4;
    return dtype == DTYPE_I8 || dtype == DTYPE_U8 || dtype == DTYPE_BOOL ? 1 : 2;
}

/* These two are for buffers, which are small, so they go byte by byte. */
HELPER void copy(struct kernel_call call, struct walk walk)
{
    unsigned width = width_of(call.dtype);
    EACH_INDEX (i)
        for (uint64_t at = i * width; at < (i + 1) * width; at++)
            ((uint8_t *)call.out)[at] = ((const uint8_t *)call.in)[at];
}

HELPER void compare(struct kernel_call call, struct walk walk)
{
    unsigned width = width_of(call.dtype);
    bool differs = false;
    EACH_INDEX (i)
        for (uint64_t at = i * width; at < (i + 1) * width; at++)
            differs |= ((const uint8_t *)call.out)[at] != ((const uint8_t *)call.in)[at];
    if (differs)
        *call.mark = call.stamp;
}

HELPER void run_kernel(enum kernel kernel, struct kernel_call call, struct walk walk)
{
    if (kernel == KERNEL_WIDEN || kernel == KERNEL_ACCUMULATE) {
        if (!take_in(call, walk, kernel == KERNEL_ACCUMULATE))
            atomicMin(call.not_finite, (unsigned long long)call.word);
    } else if (kernel == KERNEL_NARROW) {
        narrow(call, walk);
    } else if (kernel == KERNEL_COMBINE) {
        combine(call, walk);
    } else if (kernel == KERNEL_COPY) {
        copy(call, walk);
    } else if (kernel == KERNEL_COMPARE) {
        compare(call, walk);
    } else {
        EACH_INDEX (i)
            ((uint64_t *)call.out)[i] = call.word;
    }
}

#define ON_WHOLE_GRID(name, kernel)                                                                \
    KERNEL name(struct kernel_call call)                                                           \
    {                                                                                              \
        run_kernel(kernel, call, over_grid(call));                                                 \
    }

ON_WHOLE_GRID(pace_widen, KERNEL_WIDEN)
ON_WHOLE_GRID(pace_accumulate, KERNEL_ACCUMULATE)
ON_WHOLE_GRID(pace_narrow, KERNEL_NARROW)
ON_WHOLE_GRID(pace_combine, KERNEL_COMBINE)
ON_WHOLE_GRID(pace_fill, KERNEL_FILL)
ON_WHOLE_GRID(pace_copy, KERNEL_COPY)
ON_WHOLE_GRID(pace_compare, KERNEL_COMPARE)

HELPER const struct kernel_item *item_with(struct kernel_call table, uint64_t piece)
{
    const struct kernel_item *items = (const struct kernel_item *)table.in;
    uint64_t low = 0;
    for (uint64_t high = table.count; high - low > 1;) {
        uint64_t middle = (low + high) / 2;
        if (items[middle].first_piece <= piece)
            low = middle;
        else
            high = middle;
    }
    return &items[low];
}

KERNEL pace_table(struct kernel_call table)
{
    for (uint64_t piece = blockIdx.x; piece < table.word; piece += gridDim.x) {
        const struct kernel_item *item = item_with(table, piece);
        struct kernel_call call = item->call;
        uint64_t begin = (piece - item->first_piece) * PIECE_ELEMENTS;
        uint64_t end = begin + PIECE_ELEMENTS < call.count ? begin + PIECE_ELEMENTS : call.count;
        struct walk walk = {begin + threadIdx.x, end, blockDim.x};
        if (item->kernel == KERNEL_COMPARE || call.mark == NULL || *call.mark == call.stamp)
            run_kernel(item->kernel, call, walk);
    }
}

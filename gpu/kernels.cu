/* In the part of CUDA that is also C, so that tests can run them without a GPU. They are compiled
 * without fused multiply-adds, which would change the bits. */
#include "common/tensor/half.h"
#include "gpu/kernels.h"

#ifdef __CUDACC__
#define KERNEL extern "C" __global__ void
#define HELPER static __device__
#endif

#define EACH_INDEX(i)                                                                              \
    for (uint64_t i = (uint64_t)blockIdx.x * blockDim.x + threadIdx.x; i < call.count;             \
         i += (uint64_t)gridDim.x * blockDim.x)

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
HELPER bool take_in(struct kernel_call call, bool adds)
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

KERNEL pace_widen(struct kernel_call call)
{
    if (!take_in(call, false))
        atomicMin(call.not_finite, (unsigned long long)call.word);
}

KERNEL pace_accumulate(struct kernel_call call)
{
    if (!take_in(call, true))
        atomicMin(call.not_finite, (unsigned long long)call.word);
}

KERNEL pace_narrow(struct kernel_call call)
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

KERNEL pace_combine(struct kernel_call call)
{
    if (call.dtype == DTYPE_F32) {
        EACH_INDEX (i)
            ((float *)call.out)[i] += ((const float *)call.in)[i];
    } else if (call.dtype == DTYPE_F64) {
        EACH_INDEX (i)
            ((double *)call.out)[i] += ((const double *)call.in)[i];
    } else {
        take_in(call, true);
    }
}

KERNEL pace_fill(struct kernel_call call)
{
    EACH_INDEX (i)
        ((uint64_t *)call.out)[i] = call.word;
}

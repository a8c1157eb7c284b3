#include "common/tensor/kernels.h"

#include <string.h>

const char *const reduce_op_names[] = {"sum", "max", "min", "product", "and", "or", "xor", NULL};

extern const struct kernels kernels_portable, kernels_avx2, kernels_avx512;

size_t kernels_supported(const struct kernels *sets[KERNEL_SETS_MAX])
{
    size_t count = 0;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        sets[count++] = &kernels_avx512;
    /* Every processor with AVX2 also has F16C. */
    if (__builtin_cpu_supports("avx2"))
        sets[count++] = &kernels_avx2;
#endif
    sets[count++] = &kernels_portable;
    return count;
}

const struct kernels *kernels_best(void)
{
    const struct kernels *sets[KERNEL_SETS_MAX];
    kernels_supported(sets);
    return sets[0];
}

void divide_floats(void *out, const void *in, enum dtype dtype, size_t count, double divisor)
{
    const struct kernels *kernels = kernels_best();
    size_t width = dtype_size(dtype);
    double wide[1024];
    for (size_t at = 0; at < count; at += COUNT_OF(wide)) {
        size_t block = min_u64(COUNT_OF(wide), count - at);
        kernels->widen[dtype](wide, (const uint8_t *)in + at * width, 1, block);
        kernels->narrow[dtype]((uint8_t *)out + at * width, wide, divisor, block);
    }
}

void copy_part(void *out, const void *in, size_t size, bool stream)
{
    if (!stream || size < 4 * KIB) {
        memcpy(out, in, size);
        return;
    }
    size_t head = round_up((uintptr_t)out, STREAM_ALIGNMENT) - (uintptr_t)out;
    memcpy(out, in, head);
    kernels_best()->stream_copy((uint8_t *)out + head, (const uint8_t *)in + head, size - head);
}

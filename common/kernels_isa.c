/* The kernels of one instruction set, named by KERNEL_SET. The compiler vectorises the plain
 * loops. It is told not to fuse multiplications with additions, which would change the bits. */
#include "common/kernels.h"

#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define UNALIGNED __attribute__((aligned(1), may_alias))
typedef float f32 UNALIGNED;
typedef double f64 UNALIGNED;
typedef int64_t i64 UNALIGNED;
typedef int32_t i32 UNALIGNED;
typedef int16_t i16 UNALIGNED;
typedef int8_t i8;
typedef uint64_t u64 UNALIGNED;
typedef uint32_t u32 UNALIGNED;
typedef uint16_t u16 UNALIGNED;
typedef uint8_t u8;

static inline uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static void bf16_load(float *out, const u16 *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        out[i] = float_of((uint32_t)in[i] << 16);
}

static void bf16_store(u16 *out, const float *in, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(in[i]);
        uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
        bool nan = (bits & 0x7fffffff) > 0x7f800000;
        out[i] = (uint16_t)((nan ? bits | 0x400000 : nearest_even) >> 16);
    }
}

static inline float f16_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t rest = half & 0x7fffU;
    if (rest >= 0x7c00)
        return float_of(sign | 0x7f800000 | rest << 13 | (rest > 0x7c00 ? 0x400000 : 0));
    if (rest < 0x400)
        return float_of(sign | bits_of((float)rest * 0x1p-24F));
    return float_of(sign | ((rest << 13) + (112U << 23)));
}

static inline uint16_t f16_from_float(float value)
{
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    uint32_t rest = bits_of(value) & 0x7fffffff;
    if (rest > 0x7f800000)
        return (uint16_t)(sign | 0x7e00 | (rest >> 13 & 0x3ff));
    if (rest >= bits_of(65520.0F))
        return (uint16_t)(sign | 0x7c00);
    /* Next to 0.5 floats are 2^-24 apart, as subnormal halves are: the addition rounds for us. */
    if (rest < bits_of(0x1p-14F))
        return (uint16_t)(sign | (bits_of(float_of(rest) + 0.5F) - bits_of(0.5F)));
    return (uint16_t)(sign | (rest - (112U << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}

static void f16_load(float *out, const u16 *in, size_t count)
{
    size_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= count; i += 8)
        _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128((const void *)(in + i))));
#endif
    for (; i < count; i++)
        out[i] = f16_to_float(in[i]);
}

static void f16_store(u16 *out, const float *in, size_t count)
{
    size_t i = 0;
#ifdef __F16C__
    for (; i + 8 <= count; i += 8)
        _mm_storeu_si128((void *)(out + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(in + i), _MM_FROUND_TO_NEAREST_INT));
#endif
    for (; i < count; i++)
        out[i] = f16_from_float(in[i]);
}

/* Defines a scale_fn that sets each out[i] to `value`. */
#define SCALE_KERNEL(name, out_type, in_type, factor_type, value)                                  \
    static void name(void *to, const void *from, double by, size_t count)                          \
    {                                                                                              \
        out_type *out = to;                                                                        \
        const in_type *in = from;                                                                  \
        factor_type factor = (factor_type)by;                                                      \
        (void)factor;                                                                              \
        for (size_t i = 0; i < count; i++)                                                         \
            out[i] = (out_type)(value);                                                            \
    }

/* Adding 1 to an exponent of all ones, that of infinity and NaN, carries into the sign bit. */
#define f32_CARRY(in, i) ((((const u32 *)(in))[i] & 0x7f800000U) + 0x00800000U)
#define f64_CARRY(in, i) ((((const u64 *)(in))[i] & 0x7ff0000000000000U) + 0x0010000000000000U)
#define NO_CARRY(in, i) 0U

/* The same for an intake_fn. */
#define INTAKE_KERNEL(name, out_type, in_type, factor_type, carry, value)                          \
    static bool name(void *to, const void *from, double by, size_t count)                          \
    {                                                                                              \
        out_type *out = to;                                                                        \
        const in_type *in = from;                                                                  \
        factor_type factor = (factor_type)by;                                                      \
        __typeof__(carry(in, 0)) carries = 0;                                                      \
        (void)factor;                                                                              \
        for (size_t i = 0; i < count; i++) {                                                       \
            carries |= carry(in, i);                                                               \
            out[i] = (out_type)(value);                                                            \
        }                                                                                          \
        return carries >> (8 * sizeof carries - 1) == 0;                                           \
    }

#define COMBINE_KERNEL(name, type, value)                                                          \
    static void name(void *to, const void *left, const void *right, size_t count)                  \
    {                                                                                              \
        type *out = to;                                                                            \
        const type *a = left;                                                                      \
        const type *b = right;                                                                     \
        for (size_t i = 0; i < count; i++)                                                         \
            out[i] = (value);                                                                      \
    }

#define FLOAT_KERNELS(type)                                                                        \
    COMBINE_KERNEL(type##_sum, type, a[i] + b[i])                                                  \
    INTAKE_KERNEL(type##_widen, type, type, type, type##_CARRY, in[i] * factor)                    \
    INTAKE_KERNEL(type##_accumulate, type, type, type, type##_CARRY, out[i] + in[i] * factor)      \
    SCALE_KERNEL(type##_narrow, type, type, type, in[i] / factor)

#define INTEGER_KERNELS(type)                                                                      \
    INTAKE_KERNEL(type##_widen, i64, type, double, NO_CARRY, in[i])                                \
    INTAKE_KERNEL(type##_accumulate, i64, type, double, NO_CARRY, in[i] > out[i] ? in[i] : out[i]) \
    SCALE_KERNEL(type##_narrow, type, i64, double, in[i])

enum { HALF_BLOCK = 512 };

/* Runs `body` on each block of `n` elements from `at`, with a float32 scratch array `x`. */
#define IN_BLOCKS(body)                                                                            \
    for (size_t at = 0; at < count; at += HALF_BLOCK) {                                            \
        float x[HALF_BLOCK];                                                                       \
        size_t n = min_u64(HALF_BLOCK, count - at);                                                \
        body                                                                                       \
    }

/* 16-bit floats are converted a block at a time, and use the float32 kernels. */
#define HALF_KERNELS(type)                                                                         \
    static void type##_sum(void *out, const void *a, const void *b, size_t count)                  \
    {                                                                                              \
        float y[HALF_BLOCK];                                                                       \
        IN_BLOCKS(type##_load(x, (const u16 *)a + at, n); type##_load(y, (const u16 *)b + at, n);  \
                  f32_sum(x, x, y, n); type##_store((u16 *)out + at, x, n);)                       \
    }                                                                                              \
    static bool type##_widen(void *out, const void *in, double factor, size_t count)               \
    {                                                                                              \
        bool finite = true;                                                                        \
        IN_BLOCKS(type##_load(x, (const u16 *)in + at, n);                                         \
                  finite &= f32_widen((f32 *)out + at, x, factor, n);)                             \
        return finite;                                                                             \
    }                                                                                              \
    static bool type##_accumulate(void *out, const void *in, double factor, size_t count)          \
    {                                                                                              \
        bool finite = true;                                                                        \
        IN_BLOCKS(type##_load(x, (const u16 *)in + at, n);                                         \
                  finite &= f32_accumulate((f32 *)out + at, x, factor, n);)                        \
        return finite;                                                                             \
    }                                                                                              \
    static void type##_narrow(void *out, const void *in, double factor, size_t count)              \
    {                                                                                              \
        IN_BLOCKS(f32_narrow(x, (const f32 *)in + at, factor, n);                                  \
                  type##_store((u16 *)out + at, x, n);)                                            \
    }

FLOAT_KERNELS(f32)
FLOAT_KERNELS(f64)
HALF_KERNELS(f16)
HALF_KERNELS(bf16)
INTEGER_KERNELS(i64)
INTEGER_KERNELS(i32)
INTEGER_KERNELS(i16)
INTEGER_KERNELS(i8)
INTEGER_KERNELS(u32)
INTEGER_KERNELS(u16)
INTEGER_KERNELS(u8)
COMBINE_KERNEL(i64_max, i64, a[i] > b[i] ? a[i] : b[i])

#ifdef __AVX2__
static void f32_sum_streaming(void *to, const void *left, const void *right, size_t count)
{
    float *out = to;
    const f32 *a = left;
    const f32 *b = right;
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_stream_ps(out + i, _mm256_add_ps(_mm256_loadu_ps((const void *)(a + i)),
                                                _mm256_loadu_ps((const void *)(b + i))));
    _mm_sfence();
    f32_sum(out + i, a + i, b + i, count - i);
}
#endif

static void stream_copy(void *to, const void *from, size_t size)
{
    u8 *out = to;
    const u8 *in = from;
    size_t i = 0;
#ifdef __AVX2__
    for (; i + 32 <= size; i += 32)
        _mm256_stream_si256((void *)(out + i), _mm256_loadu_si256((const void *)(in + i)));
    _mm_sfence();
#endif
    memcpy(out + i, in + i, size - i);
}

#define FLOATS(kernel)                                                                             \
    [DTYPE_F32] = f32_##kernel, [DTYPE_F64] = f64_##kernel, [DTYPE_F16] = f16_##kernel,            \
    [DTYPE_BF16] = bf16_##kernel
#define INTEGERS(kernel)                                                                           \
    [DTYPE_I64] = i64_##kernel, [DTYPE_I32] = i32_##kernel, [DTYPE_I16] = i16_##kernel,            \
    [DTYPE_I8] = i8_##kernel, [DTYPE_U32] = u32_##kernel, [DTYPE_U16] = u16_##kernel,              \
    [DTYPE_U8] = u8_##kernel, [DTYPE_BOOL] = u8_##kernel
#define QUOTE(word) #word
#define NAME_OF(set) QUOTE(set)

const struct kernels KERNEL_SET = {
    .name = NAME_OF(KERNEL_SET),
    .combine = {[REDUCE_SUM] = {FLOATS(sum)}, [REDUCE_MAX] = {[DTYPE_I64] = i64_max}},
#ifdef __AVX2__
    .stream = {[REDUCE_SUM] = {[DTYPE_F32] = f32_sum_streaming}},
#endif
    .stream_copy = stream_copy,
    .widen = {FLOATS(widen), INTEGERS(widen)},
    .accumulate = {FLOATS(accumulate), INTEGERS(accumulate)},
    .narrow = {FLOATS(narrow), INTEGERS(narrow)},
};

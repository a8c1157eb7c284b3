/* The kernels of one instruction set, named by KERNEL_SET. The compiler vectorises the plain
 * loops. It is told not to fuse multiplications with additions, which would change the bits. */
#include "common/tensor/kernels.h"

#include <float.h>
#include <math.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "common/tensor/half.h"
#include "common/tensor/kernels_scan.h"
#include "common/tensor/kernels_wire.h"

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

static void bf16_store(void *out, const void *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((u16 *)out)[i] = bf16_from_float(((const f32 *)in)[i]);
}

static void bf16_load(void *out, const void *in, size_t count)
{
    for (size_t i = 0; i < count; i++)
        ((f32 *)out)[i] = bf16_to_float(((const u16 *)in)[i]);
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

enum { CHECKSUM_LANES = 16 };

/* Fletcher's two sums, in each lane. */
static uint64_t checksum(const void *in, size_t size)
{
    uint64_t sums[CHECKSUM_LANES] = {0};
    uint64_t running[CHECKSUM_LANES] = {0};
    uint64_t result = 0;
    size_t at = 0;
    for (; at + sizeof sums <= size; at += sizeof sums) {
        for (size_t lane = 0; lane < CHECKSUM_LANES; lane++) {
            uint64_t word = ((const u64 *)((const u8 *)in + at))[lane];
            /* Signs are the top bits, and two of those would cancel. */
            sums[lane] += word ^ word >> 47;
            running[lane] += sums[lane];
        }
    }
    for (size_t lane = 0; lane < CHECKSUM_LANES; lane++)
        result = (result * 0x9E3779B97F4A7C15U + sums[lane]) * 0x9E3779B97F4A7C15U + running[lane];
    for (; at < size; at++)
        result = result * 0x9E3779B97F4A7C15U + ((const u8 *)in)[at];
    return result;
}

enum { GAUGE_LANES = 32 };

/* Nothing is multiplied, which would be slow for the denormal numbers in an optimizer's moments. */
static struct gauge f32_gauge(const void *in, const uint32_t *factors, size_t count)
{
    const u32 *bits = in;
    float signed_sums[GAUGE_LANES] = {0};
    float absolute_sums[GAUGE_LANES] = {0};
    uint32_t peaks[GAUGE_LANES] = {0};
    struct gauge gauge = {0};
    size_t i = 0;
    for (; i + GAUGE_LANES <= count; i += GAUGE_LANES) {
        for (size_t lane = 0; lane < GAUGE_LANES; lane++) {
            uint32_t magnitude = bits[i + lane] & INT32_MAX;
            signed_sums[lane] += float_of(bits[i + lane] + factors[i + lane]);
            absolute_sums[lane] += float_of(magnitude);
            peaks[lane] = magnitude > peaks[lane] ? magnitude : peaks[lane];
        }
    }
    for (size_t lane = 0; lane < GAUGE_LANES; lane++) {
        gauge.signed_sum += signed_sums[lane];
        gauge.absolute_sum += absolute_sums[lane];
        gauge.peak = peaks[lane] > gauge.peak ? peaks[lane] : gauge.peak;
    }
    for (; i < count; i++) {
        uint32_t magnitude = bits[i] & INT32_MAX;
        gauge.signed_sum += float_of(bits[i] + factors[i]);
        gauge.absolute_sum += float_of(magnitude);
        gauge.peak = magnitude > gauge.peak ? magnitude : gauge.peak;
    }
    return gauge;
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
            out[i] = (type)(value);                                                                \
    }

#define FLOAT_KERNELS(type)                                                                        \
    COMBINE_KERNEL(type##_sum, type, a[i] + b[i])                                                  \
    COMBINE_KERNEL(type##_product, type, a[i] * b[i])                                              \
    COMBINE_KERNEL(type##_max, type, a[i] > b[i] || a[i] != a[i] ? a[i] : b[i])                    \
    COMBINE_KERNEL(type##_min, type, a[i] < b[i] || a[i] != a[i] ? a[i] : b[i])                    \
    INTAKE_KERNEL(type##_widen, type, type, type, type##_CARRY, in[i] * factor)                    \
    INTAKE_KERNEL(type##_accumulate, type, type, type, type##_CARRY, out[i] + in[i] * factor)      \
    SCALE_KERNEL(type##_narrow, type, type, type, in[i] / factor)

#define INTEGER_KERNELS(type)                                                                      \
    INTAKE_KERNEL(type##_widen, i64, type, double, NO_CARRY, in[i])                                \
    INTAKE_KERNEL(type##_accumulate, i64, type, double, NO_CARRY, in[i] > out[i] ? in[i] : out[i]) \
    SCALE_KERNEL(type##_narrow, type, i64, double, in[i])

/* These have the same bits with and without a sign. `wide` keeps C from promoting to int. */
#define WRAPPING_KERNELS(type, wide)                                                               \
    COMBINE_KERNEL(type##_sum, type, (wide)a[i] + b[i])                                            \
    COMBINE_KERNEL(type##_product, type, (wide)a[i] * b[i])

#define ORDER_KERNELS(type)                                                                        \
    COMBINE_KERNEL(type##_max, type, a[i] > b[i] ? a[i] : b[i])                                    \
    COMBINE_KERNEL(type##_min, type, a[i] < b[i] ? a[i] : b[i])

#define BIT_KERNELS(type)                                                                          \
    COMBINE_KERNEL(type##_and, type, a[i] & b[i])                                                  \
    COMBINE_KERNEL(type##_or, type, a[i] | b[i])                                                   \
    COMBINE_KERNEL(type##_xor, type, a[i] ^ b[i])

#define WIDTH_KERNELS(bits, wide)                                                                  \
    WRAPPING_KERNELS(u##bits, wide)                                                                \
    ORDER_KERNELS(i##bits)                                                                         \
    ORDER_KERNELS(u##bits)                                                                         \
    BIT_KERNELS(u##bits)

enum { HALF_BLOCK = 512 };

/* Runs `body` on each block of `n` elements from `at`, with a float32 scratch array `x`. */
#define IN_BLOCKS(body)                                                                            \
    for (size_t at = 0; at < count; at += HALF_BLOCK) {                                            \
        float x[HALF_BLOCK];                                                                       \
        size_t n = min_u64(HALF_BLOCK, count - at);                                                \
        body                                                                                       \
    }

/* 16-bit floats are converted a block at a time, and use the float32 kernels. */
#define HALF_COMBINE_KERNEL(type, op)                                                              \
    static void type##_##op(void *out, const void *a, const void *b, size_t count)                 \
    {                                                                                              \
        float y[HALF_BLOCK];                                                                       \
        IN_BLOCKS(type##_load(x, (const u16 *)a + at, n); type##_load(y, (const u16 *)b + at, n);  \
                  f32_##op(x, x, y, n); type##_store((u16 *)out + at, x, n);)                      \
    }

#define HALF_KERNELS(type)                                                                         \
    HALF_COMBINE_KERNEL(type, sum)                                                                 \
    HALF_COMBINE_KERNEL(type, product)                                                             \
    HALF_COMBINE_KERNEL(type, max)                                                                 \
    HALF_COMBINE_KERNEL(type, min)                                                                 \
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

#define UPDATE_KERNEL(name, type, body)                                                            \
    static void name##_loop(type *restrict w, type *restrict m, type *restrict v,                  \
                            const type *restrict gradient, struct update_factors f, size_t count)  \
    {                                                                                              \
        (void)m, (void)v;                                                                          \
        for (size_t i = 0; i < count; i++) {                                                       \
            type g = (type)f.sign * gradient[i] + (type)f.l2 * w[i];                               \
            body                                                                                   \
        }                                                                                          \
    }                                                                                              \
    static void name(struct update_arrays arrays, const struct update_factors *f, size_t count)    \
    {                                                                                              \
        name##_loop(arrays.values, arrays.moments[0], arrays.moments[1], arrays.gradient, *f,      \
                    count);                                                                        \
    }

/* The moments of a dead unit decay into subnormal numbers, which many processors are slow at. */
static inline float f32_flush(float value)
{
    return fabsf(value) < FLT_MIN ? 0 : value;
}

static inline double f64_flush(double value)
{
    return fabs(value) < DBL_MIN ? 0 : value;
}

#define UPDATE_KERNELS_OF(type, root)                                                              \
    UPDATE_KERNEL(type##_sgd, type, w[i] -= (type)f.rate * g;)                                     \
    UPDATE_KERNEL(type##_momentum, type,                                                           \
                  m[i] = type##_flush((type)f.keep * m[i] + (type)f.take * g);                     \
                  w[i] -= (type)f.rate * ((type)f.ahead * g + (type)f.scale * m[i]);)              \
    UPDATE_KERNEL(type##_adam, type, m[i] = type##_flush(m[i] + (type)f.take * (g - m[i]));        \
                  v[i] = type##_flush((type)f.keep * v[i] + (type)f.ahead * g * g);                \
                  w[i] = (type)f.shrink * w[i] -                                                   \
                         (type)f.rate * m[i] / ((type)f.scale * root(v[i]) + (type)f.epsilon);)    \
    UPDATE_KERNEL(type##_adagrad, type, m[i] += g * g;                                             \
                  w[i] -= (type)f.rate * g / (root(m[i]) + (type)f.epsilon);)

FLOAT_KERNELS(f32)
FLOAT_KERNELS(f64)
UPDATE_KERNELS_OF(f32, sqrtf)
UPDATE_KERNELS_OF(f64, sqrt)
HALF_KERNELS(f16)
HALF_KERNELS(bf16)
INTEGER_KERNELS(i64)
INTEGER_KERNELS(i32)
INTEGER_KERNELS(i16)
INTEGER_KERNELS(i8)
INTEGER_KERNELS(u32)
INTEGER_KERNELS(u16)
INTEGER_KERNELS(u8)
WIDTH_KERNELS(64, uint64_t)
WIDTH_KERNELS(32, uint32_t)
WIDTH_KERNELS(16, uint32_t)
WIDTH_KERNELS(8, uint32_t)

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

#ifdef __AVX2__
static bool f32_widen_streaming(void *to, const void *from, double by, size_t count)
{
    float *out = to;
    const f32 *in = from;
    __m256 factor = _mm256_set1_ps((float)by);
    /* Only an infinity or a NaN has all these bits. */
    __m256i exponent = _mm256_set1_epi32(0x7f800000);
    __m256i found = _mm256_setzero_si256();
    size_t i = 0;
    for (; i + 8 <= count; i += 8) {
        __m256 values = _mm256_loadu_ps((const void *)(in + i));
        __m256i bits = _mm256_and_si256(_mm256_castps_si256(values), exponent);
        found = _mm256_or_si256(found, _mm256_cmpeq_epi32(bits, exponent));
        _mm256_stream_ps(out + i, _mm256_mul_ps(values, factor));
    }
    _mm_sfence();
    return f32_widen(out + i, in + i, by, count - i) && _mm256_testz_si256(found, found) != 0;
}

static void f32_narrow_streaming(void *to, const void *from, double by, size_t count)
{
    float *out = to;
    const f32 *in = from;
    __m256 divisor = _mm256_set1_ps((float)by);
    size_t i = 0;
    for (; i + 8 <= count; i += 8)
        _mm256_stream_ps(out + i, _mm256_div_ps(_mm256_loadu_ps((const void *)(in + i)), divisor));
    _mm_sfence();
    f32_narrow(out + i, in + i, by, count - i);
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
#define BY_WIDTH(kernel, sign)                                                                     \
    [DTYPE_I64] = sign##64_##kernel, [DTYPE_I32] = sign##32_##kernel,                              \
    [DTYPE_I16] = sign##16_##kernel, [DTYPE_I8] = sign##8_##kernel, [DTYPE_U64] = u64_##kernel,    \
    [DTYPE_U32] = u32_##kernel, [DTYPE_U16] = u16_##kernel, [DTYPE_U8] = u8_##kernel
#define QUOTE(word) #word
#define NAME_OF(set) QUOTE(set)

const struct kernels KERNEL_SET = {
    .name = NAME_OF(KERNEL_SET),
    .combine = {[REDUCE_SUM] = {FLOATS(sum), BY_WIDTH(sum, u), [DTYPE_BOOL] = u8_or},
                [REDUCE_MAX] = {FLOATS(max), BY_WIDTH(max, i), [DTYPE_BOOL] = u8_or},
                [REDUCE_MIN] = {FLOATS(min), BY_WIDTH(min, i), [DTYPE_BOOL] = u8_and},
                [REDUCE_PRODUCT] = {FLOATS(product), BY_WIDTH(product, u), [DTYPE_BOOL] = u8_and},
                [REDUCE_AND] = {BY_WIDTH(and, u), [DTYPE_BOOL] = u8_and},
                [REDUCE_OR] = {BY_WIDTH(or, u), [DTYPE_BOOL] = u8_or},
                [REDUCE_XOR] = {BY_WIDTH(xor, u), [DTYPE_BOOL] = u8_xor}},
#ifdef __AVX2__
    .stream = {[REDUCE_SUM] = {[DTYPE_F32] = f32_sum_streaming}},
    .stream_widen = {[DTYPE_F32] = f32_widen_streaming},
    .stream_narrow = {[DTYPE_F32] = f32_narrow_streaming},
#endif
    .stream_copy = stream_copy,
    .widen = {FLOATS(widen), INTEGERS(widen)},
    .accumulate = {FLOATS(accumulate), INTEGERS(accumulate)},
    .narrow = {FLOATS(narrow), INTEGERS(narrow)},
    .to_bf16 = bf16_store,
    .from_bf16 = bf16_load,
    .quantise = {[WIRE_INT8] = int8_store, [WIRE_INT4] = int4_store},
    .dequantise = {[WIRE_INT8] = int8_load, [WIRE_INT4] = int4_load},
    .gauge = f32_gauge,
    .scan = scan_pages,
    .checksum = checksum,
    .update = {[UPDATE_SGD] = {f32_sgd, f64_sgd},
               [UPDATE_MOMENTUM] = {f32_momentum, f64_momentum},
               [UPDATE_ADAM] = {f32_adam, f64_adam},
               [UPDATE_ADAGRAD] = {f32_adagrad, f64_adagrad}},
};

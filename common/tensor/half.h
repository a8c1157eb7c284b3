/* half.h: 16-bit floats, for processors and GPUs alike, so that both round in the same way. */
#ifndef PACE_COMMON_TENSOR_HALF_H
#define PACE_COMMON_TENSOR_HALF_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define ANYWHERE static inline __host__ __device__
#else
#define ANYWHERE static inline
#endif

ANYWHERE uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

ANYWHERE float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

ANYWHERE float bf16_to_float(uint16_t half)
{
    return float_of((uint32_t)half << 16);
}

ANYWHERE uint16_t bf16_from_float(float value)
{
    uint32_t bits = bits_of(value);
    uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    bool nan = (bits & 0x7fffffff) > 0x7f800000;
    return (uint16_t)((nan ? bits | 0x400000 : nearest_even) >> 16);
}

ANYWHERE float f16_to_float(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16;
    uint32_t rest = half & 0x7fffU;
    if (rest >= 0x7c00)
        return float_of(sign | 0x7f800000 | rest << 13 | (rest > 0x7c00 ? 0x400000 : 0));
    if (rest < 0x400)
        return float_of(sign | bits_of((float)rest * 0x1p-24F));
    return float_of(sign | ((rest << 13) + (112U << 23)));
}

ANYWHERE uint16_t f16_from_float(float value)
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

#endif

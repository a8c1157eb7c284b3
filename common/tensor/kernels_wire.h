/* kernels_wire.h: the kernels of wire.h's integer types. Only kernels_isa.c includes it. */
#ifndef PACE_COMMON_TENSOR_KERNELS_WIRE_H
#define PACE_COMMON_TENSOR_KERNELS_WIRE_H

#include <float.h>
#include <string.h>

#include "common/tensor/half.h"
#include "common/tensor/wire.h"

/* Sets `levels` from -`most` to `most`, and returns their scale. That is rounded up, so that no
 * level is out of range. */
static inline uint16_t quantise_block(int8_t *levels, const uint8_t *in, float most)
{
    enum { SIGN = 31, BF16_SHIFT = 16, BF16_NAN = 0x7fc0 };
    /* Adding this leaves no bits for a fraction, and so rounds to the nearest integer. */
    const float rounder = 0x1.8p23F;
    float values[WIRE_BLOCK];
    uint32_t bits[WIRE_BLOCK];
    uint32_t peak_bits = 0;
    float peak;
    memcpy(values, in, sizeof values);
    memcpy(bits, in, sizeof bits);
    for (int i = 0; i < WIRE_BLOCK; i++) {
        uint32_t magnitude = bits[i] & ~(1U << SIGN);
        peak_bits = magnitude > peak_bits ? magnitude : peak_bits;
    }
    memcpy(&peak, &peak_bits, sizeof peak);
    float least_scale = peak / most;
    if (!(peak <= FLT_MAX / 2) || least_scale < FLT_MIN) {
        memset(levels, 0, WIRE_BLOCK);
        return least_scale < FLT_MIN ? 0 : BF16_NAN;
    }
    uint32_t scale_bits;
    memcpy(&scale_bits, &least_scale, sizeof scale_bits);
    uint16_t scale = (uint16_t)((scale_bits + UINT16_MAX) >> BF16_SHIFT);
    float inverse = 1 / bf16_to_float(scale);
    for (int i = 0; i < WIRE_BLOCK; i++)
        levels[i] = (int8_t)(int32_t)(values[i] * inverse + rounder - rounder);
    return scale;
}

static inline void dequantise_block(uint8_t *out, const int8_t *levels, const uint8_t *head)
{
    float values[WIRE_BLOCK];
    uint16_t scale;
    memcpy(&scale, head, sizeof scale);
    for (int i = 0; i < WIRE_BLOCK; i++)
        values[i] = (float)levels[i] * bf16_to_float(scale);
    memcpy(out, values, sizeof values);
}

enum {
    FLOATS_SIZE = WIRE_BLOCK * sizeof(float),
    INT4_BYTES = WIRE_BLOCK / 2,
    INT8_SIZE = sizeof(uint16_t) + WIRE_BLOCK,
    INT4_SIZE = sizeof(uint16_t) + INT4_BYTES,
    INT4_BIAS = 8,
};

static void int8_store(uint8_t *out, const uint8_t *in, size_t blocks)
{
    for (; blocks > 0; blocks--, out += INT8_SIZE, in += FLOATS_SIZE) {
        uint16_t scale = quantise_block((int8_t *)out + sizeof scale, in, INT8_MAX);
        memcpy(out, &scale, sizeof scale);
    }
}

static void int8_load(uint8_t *out, const uint8_t *in, size_t blocks)
{
    for (; blocks > 0; blocks--, out += FLOATS_SIZE, in += INT8_SIZE)
        dequantise_block(out, (const int8_t *)in + sizeof(uint16_t), in);
}

/* A byte has a value from each half of the block, so that no shuffle is needed. */
static void int4_store(uint8_t *out, const uint8_t *in, size_t blocks)
{
    for (; blocks > 0; blocks--, out += INT4_SIZE, in += FLOATS_SIZE) {
        int8_t levels[WIRE_BLOCK];
        uint16_t scale = quantise_block(levels, in, INT4_BIAS - 1);
        memcpy(out, &scale, sizeof scale);
        for (int i = 0; i < INT4_BYTES; i++)
            out[sizeof scale + i] =
                (uint8_t)((levels[i] + INT4_BIAS) | (levels[INT4_BYTES + i] + INT4_BIAS) << 4);
    }
}

static void int4_load(uint8_t *out, const uint8_t *in, size_t blocks)
{
    for (; blocks > 0; blocks--, out += FLOATS_SIZE, in += INT4_SIZE) {
        int8_t levels[WIRE_BLOCK];
        for (int i = 0; i < INT4_BYTES; i++) {
            levels[i] = (int8_t)((in[sizeof(uint16_t) + i] & 0xf) - INT4_BIAS);
            levels[INT4_BYTES + i] = (int8_t)((in[sizeof(uint16_t) + i] >> 4) - INT4_BIAS);
        }
        dequantise_block(out, levels, in);
    }
}

#endif

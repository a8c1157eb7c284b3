#include "common/tensor/wire.h"

#include <string.h>

#include "common/tensor/kernels.h"

const char *const wire_type_names[] = {"float32", "bfloat16", "int8", "int4", NULL};

uint64_t wire_size(enum wire_type type, uint64_t count)
{
    if (!wire_is_quantised(type))
        return count * (type == WIRE_FLOAT32 ? sizeof(float) : sizeof(uint16_t));
    return divide_up(count, WIRE_BLOCK) *
           (sizeof(uint16_t) + (type == WIRE_INT8 ? WIRE_BLOCK : WIRE_BLOCK / 2));
}

void wire_encode(enum wire_type type, void *out, const void *floats, size_t count)
{
    const struct kernels *kernels = kernels_best();
    if (type == WIRE_BFLOAT16) {
        kernels->to_bf16(out, floats, count);
        return;
    }
    size_t whole = count - count % WIRE_BLOCK;
    float last[WIRE_BLOCK] = {0};
    memcpy(last, (const uint8_t *)floats + whole * sizeof(float), (count - whole) * sizeof(float));
    kernels->quantise[type](out, floats, whole / WIRE_BLOCK);
    kernels->quantise[type]((uint8_t *)out + wire_size(type, whole), (uint8_t *)last,
                            whole < count);
}

void wire_decode(enum wire_type type, void *floats, const void *in, size_t count)
{
    const struct kernels *kernels = kernels_best();
    if (type == WIRE_BFLOAT16) {
        kernels->from_bf16(floats, in, count);
        return;
    }
    size_t whole = count - count % WIRE_BLOCK;
    float last[WIRE_BLOCK];
    kernels->dequantise[type](floats, in, whole / WIRE_BLOCK);
    kernels->dequantise[type]((uint8_t *)last, (const uint8_t *)in + wire_size(type, whole),
                              whole < count);
    memcpy((uint8_t *)floats + whole * sizeof(float), last, (count - whole) * sizeof(float));
}

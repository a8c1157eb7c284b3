#include "common/tensor/dtype.h"

#include <stdio.h>
#include <string.h>

const char *const dtype_names[] = {
    "F32",     "F64",         "F16",         "BF16",    "I64", "I32",  "I16",
    "I8",      "U64",         "U32",         "U16",     "U8",  "BOOL", "F8_E4M3",
    "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "C64", "C128", NULL};

size_t dtype_size(enum dtype dtype)
{
    static const uint8_t sizes[DTYPE_COUNT] = {4, 8, 2, 2, 8, 4, 2, 1, 8, 4,
                                               2, 1, 1, 1, 1, 1, 1, 1, 8, 16};
    return sizes[dtype];
}

enum dtype dtype_wide(enum dtype dtype)
{
    if (!dtype_is_float(dtype))
        return DTYPE_I64;
    return dtype == DTYPE_F64 ? DTYPE_F64 : DTYPE_F32;
}

bool shape_elements(const uint64_t *shape, uint32_t dimensions, uint64_t *elements)
{
    uint64_t product = 1;
    if (dimensions > MAX_DIMENSIONS)
        return false;
    for (uint32_t i = 0; i < dimensions; i++)
        if (shape[i] > MAX_BYTES || __builtin_mul_overflow(product, shape[i], &product) ||
            product > MAX_BYTES / 8)
            return false;
    *elements = product;
    return true;
}

bool shapes_equal(const uint64_t *a, uint32_t a_count, const uint64_t *b, uint32_t b_count)
{
    return a_count == b_count && (a_count == 0 || memcmp(a, b, a_count * sizeof *a) == 0);
}

struct shape_text shape_describe(enum dtype dtype, const uint64_t *shape, uint32_t dimensions)
{
    struct shape_text out;
    size_t length = (size_t)snprintf(out.text, sizeof out.text, "%s[", dtype_names[dtype]);
    for (uint32_t i = 0; i < dimensions && i < MAX_DIMENSIONS; i++)
        length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%s%" PRIu64,
                                   i > 0 ? ", " : "", shape[i]);
    snprintf(out.text + length, sizeof out.text - length, "]");
    return out;
}

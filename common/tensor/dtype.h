/* dtype.h: element types. Their names are those of the safetensors format, which lacks C128. */
#ifndef PACE_COMMON_TENSOR_DTYPE_H
#define PACE_COMMON_TENSOR_DTYPE_H

#include "common/util/util.h"

enum dtype {
    DTYPE_F32,
    DTYPE_F64,
    DTYPE_F16,
    DTYPE_BF16,
    DTYPE_I64,
    DTYPE_I32,
    DTYPE_I16,
    DTYPE_I8,
    DTYPE_U64,
    DTYPE_U32,
    DTYPE_U16,
    DTYPE_U8,
    DTYPE_BOOL,
    DTYPE_F8_E4M3,
    DTYPE_F8_E5M2,
    DTYPE_F8_E4M3FNUZ,
    DTYPE_F8_E5M2FNUZ,
    DTYPE_F8_E8M0,
    DTYPE_C64,
    DTYPE_C128,
    DTYPE_COUNT
};

extern const char *const dtype_names[];

size_t dtype_size(enum dtype dtype);

/* The four types that gradients may have. */
static inline bool dtype_is_float(enum dtype dtype)
{
    return dtype <= DTYPE_BF16;
}

/* The type of a complex number's two parts. Any other type is its own. */
static inline enum dtype dtype_real(enum dtype dtype)
{
    return dtype == DTYPE_C64 ? DTYPE_F32 : dtype == DTYPE_C128 ? DTYPE_F64 : dtype;
}

/* The type in which a file holds the values. Safetensors has no C128, so that is pairs of F64. */
static inline enum dtype dtype_stored(enum dtype dtype)
{
    return dtype == DTYPE_C128 ? DTYPE_F64 : dtype;
}

/* The type in which values of `dtype` are accumulated: F32, F64 or I64. */
enum dtype dtype_wide(enum dtype dtype);

/* False if the tensor has too many dimensions or exceeds MAX_BYTES. */
bool shape_elements(const uint64_t *shape, uint32_t dimensions, uint64_t *elements);

bool shapes_equal(const uint64_t *a, uint32_t a_count, const uint64_t *b, uint32_t b_count);

struct shape_text {
    char text[16 + 22 * MAX_DIMENSIONS];
};

/* As in "F32[256, 784]". */
struct shape_text shape_describe(enum dtype dtype, const uint64_t *shape, uint32_t dimensions);

#endif

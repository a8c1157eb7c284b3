/* wire.h: the types in which float32 values may travel between nodes.
 *
 * The integer types are quantised in blocks. A block has a bfloat16 scale, and then its values as
 * signed multiples of that. A block with a value that is not finite arrives as NaNs. */
#ifndef PACE_COMMON_TENSOR_WIRE_H
#define PACE_COMMON_TENSOR_WIRE_H

#include "common/util/util.h"

enum wire_type { WIRE_FLOAT32, WIRE_BFLOAT16, WIRE_INT8, WIRE_INT4, WIRE_TYPES };

extern const char *const wire_type_names[];

enum { WIRE_BLOCK = 64 };

static inline bool wire_is_quantised(enum wire_type type)
{
    return type >= WIRE_INT8;
}

/* The bytes that so many values take. */
uint64_t wire_size(enum wire_type type, uint64_t count);

/* These are not for WIRE_FLOAT32. */
void wire_encode(enum wire_type type, void *out, const void *floats, size_t count);
void wire_decode(enum wire_type type, void *floats, const void *in, size_t count);

#endif

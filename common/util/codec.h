/* codec.h: structs as msgpack. A struct is an array of its fields, in the schema's order. */
#ifndef PACE_COMMON_UTIL_CODEC_H
#define PACE_COMMON_UTIL_CODEC_H

#include "common/util/error.h"
#include "common/util/schema.h"

/* Zeroed when empty. The caller frees `data`. */
struct bytes {
    uint8_t *data;
    size_t size, capacity;
};

/* These are false without memory. */
bool bytes_reserve(struct bytes *bytes, size_t more);
bool bytes_append(struct bytes *bytes, const void *data, size_t size);
bool codec_write(const struct schema *schema, const void *value, struct bytes *out);

/* Reads one value from untrusted input, starting at `*offset` and advancing it. Memory use is
 * proportional to the input's size. The value points into `arena`, never into the input. */
bool codec_read(const struct schema *schema, const uint8_t *data, size_t size, size_t *offset,
                void *value, struct arena *arena, struct error *error);

/* A hash of the value, which is never 0 except without memory. */
uint64_t codec_digest(const struct schema *schema, const void *value);

#endif

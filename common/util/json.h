/* json.h: structs as JSON objects, with the keys of their schemas.
 *
 * A missing key reads as zero and an unknown one is ignored, so stored formats can gain fields. */
#ifndef PACE_COMMON_UTIL_JSON_H
#define PACE_COMMON_UTIL_JSON_H

#include <jansson.h>

#include "common/util/error.h"
#include "common/util/schema.h"

enum json_style {
    JSON_ALL_FIELDS, /* Empty text is null. */
    JSON_SKIP_ZEROS, /* Enums and structs are still written. */
};

json_t *json_from_struct(const struct schema *schema, const void *value, enum json_style style);

/* `value` must be zeroed. It points into `arena` afterwards. */
bool json_to_struct(const struct schema *schema, const json_t *json, void *value,
                    struct arena *arena, struct error *error);

/* Takes `json`. The caller frees the text. */
char *json_into_text(json_t *json, size_t flags);

#endif

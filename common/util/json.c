#include "common/util/json.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"

static json_t *from_text(const char *text, enum json_style style)
{
    if (!text_is_set(text))
        return style == JSON_ALL_FIELDS ? json_null() : NULL;
    char *copy = or_abort(strdup(text));
    text_repair_utf8(copy);
    json_t *json = or_abort(json_string(copy));
    free(copy);
    return json;
}

static json_t *from_list(const struct field *field, const char *value, enum json_style style)
{
    const char *items = *(const char *const *)(value + field->offset);
    uint32_t count = *(const uint32_t *)(value + field->count_offset);
    if (count == 0 && style == JSON_SKIP_ZEROS)
        return NULL;
    json_t *array = or_abort(json_array());
    for (size_t i = 0; i < count; i++)
        json_array_append_new(
            array, json_from_struct(field->schema, items + i * field->schema->size, style));
    return array;
}

static json_t *from_integer(json_int_t number, enum json_style style)
{
    return number == 0 && style == JSON_SKIP_ZEROS ? NULL : or_abort(json_integer(number));
}

static json_t *from_real(double number, enum field_kind kind, enum json_style style)
{
    if (number == 0 && !signbit(number) && style == JSON_SKIP_ZEROS)
        return NULL;
    if (isfinite(number))
        return or_abort(json_real(number));
    return kind == FIELD_MEASURE ? json_null() : or_abort(json_sprintf("%f", number));
}

/* NULL for a field that the style leaves out. */
static json_t *from_field(const struct field *field, const char *value, enum json_style style)
{
    const void *member = value + field->offset;
    switch (field->kind) {
    case FIELD_BOOL:
        return *(const bool *)member || style == JSON_ALL_FIELDS
                   ? json_boolean(*(const bool *)member)
                   : NULL;
    case FIELD_U32:
        return from_integer(*(const uint32_t *)member, style);
    case FIELD_U64:
    case FIELD_I64:
        return from_integer(*(const int64_t *)member, style);
    case FIELD_HEX:
        return or_abort(json_sprintf("%016" PRIx64, *(const uint64_t *)member));
    case FIELD_F64:
    case FIELD_MEASURE:
        return from_real(*(const double *)member, field->kind, style);
    case FIELD_TEXT:
        return from_text(*(const char *const *)member, style);
    case FIELD_ENUM:
        return or_abort(json_string(field->names[*(const uint32_t *)member]));
    case FIELD_STRUCT:
        return json_from_struct(field->schema, member, style);
    case FIELD_LIST:
        return from_list(field, value, style);
    case FIELD_BYTES:
        break;
    }
    return NULL;
}

json_t *json_from_struct(const struct schema *schema, const void *value, enum json_style style)
{
    if (schema->fields[0].key == NULL)
        return from_field(schema->fields, value, JSON_ALL_FIELDS);
    json_t *object = or_abort(json_object());
    EACH (field, schema, fields) {
        json_t *member = from_field(field, value, style);
        if (member != NULL && json_object_set_new(object, field->key, member) != 0)
            out_of_memory();
    }
    return object;
}

static bool to_list(const struct field *field, const json_t *json, char *value, struct arena *arena,
                    struct error *error)
{
    size_t count = json_array_size(json);
    char *items = or_abort(arena_alloc(arena, count, field->schema->size));
    *(char **)(value + field->offset) = items;
    *(uint32_t *)(value + field->count_offset) = (uint32_t)count;
    for (size_t i = 0; i < count; i++)
        if (!json_to_struct(field->schema, json_array_get(json, i), items + i * field->schema->size,
                            arena, error))
            return false;
    return true;
}

static bool to_enum(const char *const *names, const char *text, uint32_t *number)
{
    for (*number = 0; names[*number] != NULL; (*number)++)
        if (strcmp(names[*number], text) == 0)
            return true;
    return false;
}

/* `json` is not null. */
static bool to_scalar(const struct field *field, const json_t *json, void *member)
{
    const char *text = json_string_value(json);
    json_int_t integer = json_integer_value(json);
    char *end = NULL;
    switch (field->kind) {
    case FIELD_BOOL:
        *(bool *)member = json_is_true(json);
        return json_is_boolean(json);
    case FIELD_U32:
        *(uint32_t *)member = (uint32_t)integer;
        return json_is_integer(json) && integer >= 0 && integer <= UINT32_MAX;
    case FIELD_U64:
    case FIELD_I64:
        *(int64_t *)member = integer;
        return json_is_integer(json) && (integer >= 0 || field->kind == FIELD_I64);
    case FIELD_HEX:
        *(uint64_t *)member = text == NULL ? 0 : strtoull(text, &end, 16);
        return text != NULL && end == text + 16 && *end == '\0';
    case FIELD_F64:
    case FIELD_MEASURE:
        *(double *)member = text == NULL ? json_number_value(json) : strtod(text, &end);
        return text == NULL ? json_is_number(json) : end != text && *end == '\0';
    case FIELD_ENUM:
        return text != NULL && to_enum(field->names, text, member);
    default:
        return false;
    }
}

static bool to_field(const struct field *field, const json_t *json, char *value,
                     struct arena *arena, struct error *error)
{
    void *member = value + field->offset;
    bool absent = json == NULL || json_is_null(json);
    if (field->kind == FIELD_STRUCT)
        return json_to_struct(field->schema, absent ? NULL : json, member, arena, error);
    if (field->kind == FIELD_LIST && (absent || json_is_array(json)))
        return to_list(field, json, value, arena, error);
    if (field->kind == FIELD_TEXT && (absent || json_is_string(json))) {
        *(char **)member =
            or_abort(arena_text(arena, json_string_value(json), json_string_length(json)));
        return true;
    }
    if (field->kind == FIELD_MEASURE && json_is_null(json))
        *(double *)member = NAN;
    return absent || to_scalar(field, json, member) ||
           FAIL(error, "\"%s\" has a value that it cannot have",
                field->key == NULL ? "an item" : field->key);
}

bool json_to_struct(const struct schema *schema, const json_t *json, void *value,
                    struct arena *arena, struct error *error)
{
    if (schema->fields[0].key == NULL)
        return to_field(schema->fields, json, value, arena, error);
    if (json != NULL && !json_is_object(json))
        return FAIL(error, "an object with \"%s\" was expected", schema->fields[0].key);
    EACH (field, schema, fields)
        if (!to_field(field, json_object_get(json, field->key), value, arena, error))
            return false;
    return true;
}

char *json_into_text(json_t *json, size_t flags)
{
    char *text = or_abort(json_dumps(json, flags));
    json_decref(json);
    return text;
}

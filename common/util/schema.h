/* schema.h: tables that describe structs, from which msgpack and JSON are read and written. */
#ifndef PACE_COMMON_UTIL_SCHEMA_H
#define PACE_COMMON_UTIL_SCHEMA_H

#include "common/util/util.h"

enum field_kind {
    FIELD_BOOL,
    FIELD_U32,
    FIELD_U64,
    FIELD_I64,
    FIELD_HEX,     /* A uint64_t whose every bit matters, which JSON holds as a string. */
    FIELD_F64,     /* JSON holds infinities and NaN as strings. */
    FIELD_MEASURE, /* A double that is null in JSON unless it is finite. */
    FIELD_TEXT,    /* Written as "" if NULL, and never read as NULL. */
    FIELD_ENUM,
    FIELD_STRUCT,
    FIELD_LIST,  /* A pointer `name` beside a uint32_t `name_count`. */
    FIELD_BYTES, /* The same, of any bytes. Only for the wire, not for JSON or schema_own(). */
};

struct field {
    const char *key; /* In JSON. Empty if it is only for the wire, and NULL for a bare value. */
    enum field_kind kind;
    size_t offset, count_offset;
    const struct schema *schema;
    const char *const *names; /* Of an enum's values, ending in NULL. */
};

struct schema {
    size_t size;
    const struct field *fields;
    size_t fields_count;
};

/* The macros below describe members of the struct that SELF names. A member that JSON holds has its
 * key as the last argument. Keys are stored or parsed by users, so they never change, whatever the
 * member is called. */
#define KIND_OF(member)                                                                            \
    _Generic(((SELF *)0)->member, bool                                                             \
             : FIELD_BOOL, uint32_t                                                                \
             : FIELD_U32, uint64_t                                                                 \
             : FIELD_U64, int64_t                                                                  \
             : FIELD_I64, double                                                                   \
             : FIELD_F64, const char *                                                             \
             : FIELD_TEXT)
#define FIELD_WITH(member, json_key, ...)                                                          \
    {                                                                                              \
        .key = json_key, .offset = offsetof(SELF, member), __VA_ARGS__                             \
    }
#define PLAIN(member, ...) FIELD_WITH(member, "" __VA_ARGS__, .kind = KIND_OF(member))
#define HEX(member, ...) FIELD_WITH(member, "" __VA_ARGS__, .kind = FIELD_HEX)
#define MEASURE(member, ...) FIELD_WITH(member, "" __VA_ARGS__, .kind = FIELD_MEASURE)
#define ENUM(member, list, ...)                                                                    \
    FIELD_WITH(member, "" __VA_ARGS__, .kind = FIELD_ENUM, .names = (list))
#define STRUCT(member, type, ...)                                                                  \
    FIELD_WITH(member, "" __VA_ARGS__, .kind = FIELD_STRUCT, .schema = &type##_schema)
#define LIST(member, type, ...)                                                                    \
    FIELD_WITH(member, "" __VA_ARGS__, .kind = FIELD_LIST,                                         \
               .count_offset = offsetof(SELF, member##_count), .schema = &type##_schema)
#define BYTES(member)                                                                              \
    FIELD_WITH(member, "", .kind = FIELD_BYTES, .count_offset = offsetof(SELF, member##_count))

/* Defines `type_schema`. */
#define SCHEMA(type, ...)                                                                          \
    static const struct field type##_fields[] = {__VA_ARGS__};                                     \
    const struct schema type##_schema = {sizeof(SELF), type##_fields, COUNT_OF(type##_fields)}

extern const struct schema u64_schema;

/* An arena holds what a decoder allocates, and is freed all at once. */
struct arena;
struct arena *arena_new(void);
void arena_free(struct arena *arena); /* Accepts NULL. */

/* Zeroed. NULL without memory. */
void *arena_alloc(struct arena *arena, size_t count, size_t size);
char *arena_text(struct arena *arena, const char *text, size_t length);

/* Makes `value` point only into `arena`. False without memory. */
bool schema_own(const struct schema *schema, void *value, struct arena *arena);

#endif

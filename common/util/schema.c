#include "common/util/schema.h"

#include <msgpack.h>
#include <string.h>

static const struct field u64_fields[] = {{.kind = FIELD_U64}};
const struct schema u64_schema = {sizeof(uint64_t), u64_fields, 1};

/* An arena is a msgpack zone under another name, so that few files need that header. */
struct arena *arena_new(void)
{
    return (struct arena *)msgpack_zone_new(960);
}

void arena_free(struct arena *arena)
{
    msgpack_zone_free((msgpack_zone *)arena);
}

void *arena_alloc(struct arena *arena, size_t count, size_t size)
{
    /* The zone aligns only to an int. */
    size_t total = count * size;
    uint8_t *bytes = msgpack_zone_malloc_no_align((msgpack_zone *)arena, total + 8);
    if (bytes == NULL)
        return NULL;
    return memset(bytes + (-(uintptr_t)bytes & 7), 0, total);
}

char *arena_text(struct arena *arena, const char *text, size_t length)
{
    char *copy = arena_alloc(arena, length + 1, 1);
    if (copy != NULL && length > 0)
        memcpy(copy, text, length);
    return copy;
}

static bool own_list(const struct field *field, char *value, struct arena *arena)
{
    char **items = (char **)(value + field->offset);
    size_t count = *(uint32_t *)(value + field->count_offset);
    char *copy = arena_alloc(arena, count, field->schema->size);
    if (copy == NULL)
        return false;
    if (count > 0)
        memcpy(copy, *items, count * field->schema->size);
    *items = copy;
    for (size_t i = 0; i < count; i++)
        if (!schema_own(field->schema, copy + i * field->schema->size, arena))
            return false;
    return true;
}

bool schema_own(const struct schema *schema, void *value, struct arena *arena)
{
    EACH (field, schema, fields) {
        void *member = (char *)value + field->offset;
        if (field->kind == FIELD_TEXT) {
            const char **text = member;
            *text = arena_text(arena, *text, *text == NULL ? 0 : strlen(*text));
            if (*text == NULL)
                return false;
        }
        if ((field->kind == FIELD_STRUCT && !schema_own(field->schema, member, arena)) ||
            (field->kind == FIELD_LIST && !own_list(field, value, arena)))
            return false;
    }
    return true;
}

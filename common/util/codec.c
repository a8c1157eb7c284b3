#include "common/util/codec.h"

#include <msgpack.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

bool bytes_reserve(struct bytes *bytes, size_t more)
{
    if (bytes->data != NULL && more <= bytes->capacity - bytes->size)
        return true;
    size_t capacity = max_u64(max_u64(256, 2 * bytes->capacity), bytes->size + more);
    uint8_t *data = realloc(bytes->data, capacity);
    if (data == NULL)
        return false;
    bytes->data = data;
    bytes->capacity = capacity;
    return true;
}

bool bytes_append(struct bytes *bytes, const void *data, size_t size)
{
    if (!bytes_reserve(bytes, size))
        return false;
    if (size > 0)
        memcpy(bytes->data + bytes->size, data, size);
    bytes->size += size;
    return true;
}

static int on_packed(void *bytes, const char *data, size_t size)
{
    return bytes_append(bytes, data, size) ? 0 : -1;
}

static bool write_struct(const struct schema *schema, const char *value, msgpack_packer *packer);

static bool write_list(const struct field *field, const char *value, msgpack_packer *packer)
{
    const char *items = *(const char *const *)(value + field->offset);
    uint32_t count = *(const uint32_t *)(value + field->count_offset);
    bool ok = msgpack_pack_array(packer, count) == 0;
    for (size_t i = 0; ok && i < count; i++)
        ok = write_struct(field->schema, items + i * field->schema->size, packer);
    return ok;
}

static bool write_field(const struct field *field, const char *value, msgpack_packer *packer)
{
    const void *member = value + field->offset;
    switch (field->kind) {
    case FIELD_BOOL:
        return (*(const bool *)member ? msgpack_pack_true(packer) : msgpack_pack_false(packer)) ==
               0;
    case FIELD_U32:
    case FIELD_ENUM:
        return msgpack_pack_uint32(packer, *(const uint32_t *)member) == 0;
    case FIELD_U64:
    case FIELD_HEX:
        return msgpack_pack_uint64(packer, *(const uint64_t *)member) == 0;
    case FIELD_I64:
        return msgpack_pack_int64(packer, *(const int64_t *)member) == 0;
    case FIELD_F64:
    case FIELD_MEASURE:
        return msgpack_pack_double(packer, *(const double *)member) == 0;
    case FIELD_TEXT: {
        const char *text = *(const char *const *)member;
        return msgpack_pack_str_with_body(packer, text, text == NULL ? 0 : strlen(text)) == 0;
    }
    case FIELD_BYTES: {
        uint32_t size = *(const uint32_t *)(value + field->count_offset);
        return msgpack_pack_str_with_body(packer, *(const char *const *)member, size) == 0;
    }
    case FIELD_STRUCT:
        return write_struct(field->schema, member, packer);
    case FIELD_LIST:
        return write_list(field, value, packer);
    }
    return false;
}

static bool write_struct(const struct schema *schema, const char *value, msgpack_packer *packer)
{
    bool ok = msgpack_pack_array(packer, schema->fields_count) == 0;
    EACH (field, schema, fields)
        ok = ok && write_field(field, value, packer);
    return ok;
}

bool codec_write(const struct schema *schema, const void *value, struct bytes *out)
{
    msgpack_packer packer;
    msgpack_packer_init(&packer, out, on_packed);
    return write_struct(schema, value, &packer);
}

/* How many bytes of length or value follow a tag, or -1 for a tag that no schema writes. */
static int width_after(uint8_t tag)
{
    if (tag < 0x80 || tag >= 0xe0 || (tag >= 0x90 && tag < 0xc0) || tag == 0xc2 || tag == 0xc3)
        return 0;
    if (tag == 0xcb)
        return 8;
    if (tag >= 0xcc && tag <= 0xd3)
        return 1 << ((tag - 0xcc) % 4);
    if (tag >= 0xd9 && tag <= 0xdb)
        return 1 << (tag - 0xd9);
    return tag == 0xdc || tag == 0xdd ? 2 << (tag - 0xdc) : -1;
}

/* msgpack-c allocates for an array's stated length before it sees any item, so first check that
 * every stated item is really there. */
static bool is_complete(const uint8_t *data, size_t size, size_t at)
{
    for (uint64_t expected = 1; expected > 0; expected--) {
        if (at >= size || expected > size - at)
            return false;
        uint8_t tag = data[at++];
        int width = width_after(tag);
        if (width < 0 || (size_t)width > size - at)
            return false;
        uint64_t number = 0;
        for (int i = 0; i < width; i++)
            number = number << 8 | data[at++];
        if ((tag & 0xf0) == 0x90 || tag == 0xdc || tag == 0xdd)
            expected += width == 0 ? tag & 0x0fU : number;
        else if ((tag & 0xe0) == 0xa0 || (tag >= 0xd9 && tag <= 0xdb))
            at += width == 0 ? tag & 0x1fU : number;
    }
    return at <= size;
}

static bool read_struct(const struct schema *schema, const msgpack_object *object, char *value,
                        struct arena *arena);

static bool read_list(const struct field *field, const msgpack_object *object, char *value,
                      struct arena *arena)
{
    if (object->type != MSGPACK_OBJECT_ARRAY)
        return false;
    const msgpack_object_array *array = &object->via.array;
    /* Allocate only for items that have all their fields. */
    for (size_t i = 0; i < array->size; i++)
        if (array->ptr[i].type != MSGPACK_OBJECT_ARRAY ||
            array->ptr[i].via.array.size != field->schema->fields_count)
            return false;
    char *items = arena_alloc(arena, array->size, field->schema->size);
    bool ok = items != NULL;
    for (size_t i = 0; ok && i < array->size; i++)
        ok = read_struct(field->schema, &array->ptr[i], items + i * field->schema->size, arena);
    *(char **)(value + field->offset) = items;
    *(uint32_t *)(value + field->count_offset) = array->size;
    return ok;
}

static bool is_named(const char *const *names, uint64_t number)
{
    for (uint64_t i = 0; names[i] != NULL; i++)
        if (i == number)
            return true;
    return false;
}

static bool read_unsigned(const struct field *field, uint64_t number, void *member)
{
    if (field->kind == FIELD_U64 || field->kind == FIELD_HEX) {
        *(uint64_t *)member = number;
        return true;
    }
    *(uint32_t *)member = (uint32_t)number;
    return field->kind == FIELD_ENUM ? is_named(field->names, number) : number <= UINT32_MAX;
}

static bool read_field(const struct field *field, const msgpack_object *object, char *value,
                       struct arena *arena)
{
    void *member = value + field->offset;
    bool positive = object->type == MSGPACK_OBJECT_POSITIVE_INTEGER;
    switch (field->kind) {
    case FIELD_BOOL:
        *(bool *)member = object->type == MSGPACK_OBJECT_BOOLEAN && object->via.boolean;
        return object->type == MSGPACK_OBJECT_BOOLEAN;
    case FIELD_U32:
    case FIELD_ENUM:
    case FIELD_U64:
    case FIELD_HEX:
        return positive && read_unsigned(field, object->via.u64, member);
    case FIELD_I64:
        *(int64_t *)member = object->via.i64;
        return positive ? object->via.i64 >= 0 : object->type == MSGPACK_OBJECT_NEGATIVE_INTEGER;
    case FIELD_F64:
    case FIELD_MEASURE:
        *(double *)member = object->via.f64;
        return object->type == MSGPACK_OBJECT_FLOAT64;
    case FIELD_TEXT:
    case FIELD_BYTES:
        if (object->type != MSGPACK_OBJECT_STR)
            return false;
        if (field->kind == FIELD_BYTES)
            *(uint32_t *)(value + field->count_offset) = object->via.str.size;
        *(char **)member = arena_text(arena, object->via.str.ptr, object->via.str.size);
        return *(char **)member != NULL;
    case FIELD_STRUCT:
        return read_struct(field->schema, object, member, arena);
    case FIELD_LIST:
        return read_list(field, object, value, arena);
    }
    return false;
}

static bool read_struct(const struct schema *schema, const msgpack_object *object, char *value,
                        struct arena *arena)
{
    bool ok =
        object->type == MSGPACK_OBJECT_ARRAY && object->via.array.size == schema->fields_count;
    for (size_t i = 0; ok && i < schema->fields_count; i++)
        ok = read_field(&schema->fields[i], &object->via.array.ptr[i], value, arena);
    return ok;
}

bool codec_read(const struct schema *schema, const uint8_t *data, size_t size, size_t *offset,
                void *value, struct arena *arena, struct error *error)
{
    if (!is_complete(data, size, *offset))
        return FAIL(error, "a message is cut short or is not Paceline's");
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    bool ok = msgpack_unpack_next(&unpacked, (const char *)data, size, offset) ==
                  MSGPACK_UNPACK_SUCCESS &&
              read_struct(schema, &unpacked.data, value, arena);
    msgpack_unpacked_destroy(&unpacked);
    return ok || FAIL(error, "a message does not have the fields of its type");
}

uint64_t codec_digest(const struct schema *schema, const void *value)
{
    struct bytes bytes = {0};
    uint64_t digest =
        codec_write(schema, value, &bytes) ? XXH3_64bits(bytes.data, bytes.size) | 1 : 0;
    free(bytes.data);
    return digest;
}

/* A quicker way to carry messages than the codec, which would take most of the simulator's time.
 *
 * The linker puts these functions in the codec's place. A message becomes a copy of its struct,
 * then all that it points to, then the places of those pointers. Some seeds keep the real codec. */
#include <string.h>

#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
bool __real_message_encode(const struct message *message, struct bytes *out);
struct message *__real_message_decode(const uint8_t *data, size_t size, struct error *error);
bool __wrap_message_encode(const struct message *message, struct bytes *out);
struct message *__wrap_message_decode(const uint8_t *data, size_t size, struct error *error);

#define DECLARE_SCHEMA(type, member, body) extern const struct schema body##_schema;
#define SCHEMA_OF(type, member, body) &body##_schema,
MESSAGES(DECLARE_SCHEMA) /* NOLINT(readability-redundant-declaration) */
static const struct schema *const schemas[] = {MESSAGES(SCHEMA_OF)};

struct head {
    enum message_type type;
    struct envelope envelope;
    size_t pointers_at;
};

static struct bytes pointers;

static size_t append(struct bytes *out, const void *data, size_t size)
{
    size_t at = round_up(out->size, sizeof(uint64_t));
    if (!bytes_reserve(out, sizeof(uint64_t) + size))
        out_of_memory();
    if (size > 0)
        memcpy(out->data + at, data, size);
    out->size = at + size;
    return at;
}

/* The struct is at `at` in `out` already. Each of its pointers becomes a place in `out`. */
static void append_pointees(const struct schema *schema, struct bytes *out, size_t at)
{
    EACH (field, schema, fields) {
        size_t member = at + field->offset;
        if (field->kind == FIELD_STRUCT)
            append_pointees(field->schema, out, member);
        if (field->kind < FIELD_TEXT || field->kind == FIELD_ENUM || field->kind == FIELD_STRUCT)
            continue;
        const char *pointee = *(const char **)(out->data + member);
        size_t count =
            field->kind == FIELD_TEXT ? 0 : *(uint32_t *)(out->data + at + field->count_offset);
        size_t size = field->kind == FIELD_LIST ? count * field->schema->size : count;
        if (field->kind == FIELD_TEXT)
            size = strlen(pointee = pointee == NULL ? "" : pointee) + 1;
        size_t place = append(out, pointee, size);
        *(size_t *)(out->data + member) = place;
        append(&pointers, &member, sizeof member);
        for (size_t i = 0; field->kind == FIELD_LIST && i < count; i++)
            append_pointees(field->schema, out, place + i * field->schema->size);
    }
}

bool __wrap_message_encode(const struct message *message, struct bytes *out)
{
    if (sim_uses_codec)
        return __real_message_encode(message, out);
    const struct schema *schema = schemas[message->type];
    pointers.size = 0;
    append(out, &(struct head){message->type, message->envelope}, sizeof(struct head));
    append_pointees(schema, out, append(out, &message->heartbeat, schema->size));
    size_t pointers_at = append(out, pointers.data, pointers.size);
    ((struct head *)out->data)->pointers_at = pointers_at;
    return true;
}

struct message *__wrap_message_decode(const uint8_t *data, size_t size, struct error *error)
{
    if (sim_uses_codec)
        return __real_message_decode(data, size, error);
    const struct head *head = (const struct head *)data;
    struct message *message = or_abort(malloc(sizeof *message + head->pointers_at));
    uint8_t *copy = memcpy(message + 1, data, head->pointers_at);
    for (size_t at = head->pointers_at; at < size; at += sizeof(size_t)) {
        uint8_t *pointer = copy + *(const size_t *)(data + at);
        *(uint8_t **)pointer = copy + *(size_t *)pointer;
    }
    *message = (struct message){head->type, .envelope = head->envelope, .references = 1};
    memcpy(&message->heartbeat, copy + sizeof *head, schemas[head->type]->size);
    return message;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

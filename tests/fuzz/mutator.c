/* Changes scenes field by field, along their schemas. Changing bytes would mostly give messages
 * that no state machine ever sees. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "tests/fuzz/scene.h"
#include "tests/support/chance.h"

enum { MOST_CHANGES = 4, GROWTH = 64, LONGEST_RUN = 8 };

#define DECLARE_SCHEMA(type, member, body) extern const struct schema body##_schema;
#define BODY_SCHEMA(type, member, body) &body##_schema,
MESSAGES(DECLARE_SCHEMA)
extern const struct schema envelope_schema;
static const struct schema *const body_schemas[] = {MESSAGES(BODY_SCHEMA)};

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);

struct mutator {
    struct chance chance;
    struct arena *arena;
};

static uint32_t below(struct mutator *mutator, size_t limit)
{
    return chance_in(&mutator->chance, 0, limit - 1);
}

static uint64_t other_number(struct mutator *mutator, uint64_t old, unsigned bits)
{
    uint64_t power = (uint64_t)1 << below(mutator, bits);
    uint64_t small = below(mutator, 12);
    const uint64_t numbers[] = {0,     small,     old + 1,     old - 1, old + small,  old - small,
                                power, power - 1, old ^ power, NEVER,   NEVER - small};
    return numbers[below(mutator, COUNT_OF(numbers))];
}

static double other_real(struct mutator *mutator)
{
    const double reals[] = {0, -1, 1e300, 1e-300, INFINITY, -INFINITY, NAN};
    return reals[below(mutator, COUNT_OF(reals))];
}

static uint32_t other_name(struct mutator *mutator, const char *const *names)
{
    size_t count = 1;
    while (names[count] != NULL)
        count++;
    return below(mutator, count);
}

/* The result ends in a NUL. */
static void *other_bytes(struct mutator *mutator, const void *old, uint32_t *size)
{
    uint8_t *bytes = or_abort(arena_alloc(mutator->arena, *size + GROWTH + 1, 1));
    if (*size > 0)
        memcpy(bytes, old, *size);
    *size = below(mutator, 10) == 0 ? 0 : LLVMFuzzerMutate(bytes, *size, *size + GROWTH);
    bytes[*size] = 0;
    return bytes;
}

static void change_struct(struct mutator *mutator, const struct schema *schema, void *value);

/* Drops a run of items, cuts the list short, repeats a run elsewhere, or adds a new item. */
static void change_length(struct mutator *mutator, const struct schema *schema, char **items,
                          uint32_t *count)
{
    size_t size = schema->size;
    size_t from = below(mutator, *count + 1);
    size_t run = min_u64(*count - from, 1 + below(mutator, 2) * below(mutator, LONGEST_RUN));
    if (run > 0 && below(mutator, 2) == 0) {
        run = below(mutator, 3) == 0 ? *count - from : run;
        *count -= run;
        memmove(*items + from * size, *items + (from + run) * size, (*count - from) * size);
        return;
    }
    size_t to = below(mutator, *count + 1);
    size_t added = max_u64(run, 1);
    char *longer = or_abort(arena_alloc(mutator->arena, *count + added, size));
    if (*count > 0) {
        memcpy(longer, *items, to * size);
        memcpy(longer + to * size, *items + from * size, run * size);
        memcpy(longer + (to + added) * size, *items + to * size, (*count - to) * size);
    }
    if (below(mutator, 2) == 0)
        change_struct(mutator, schema, longer + to * size);
    *items = longer;
    *count += added;
}

static void change_struct(struct mutator *mutator, const struct schema *schema, void *value)
{
    const struct field *field = &schema->fields[below(mutator, schema->fields_count)];
    void *member = (char *)value + field->offset;
    uint32_t *count = (void *)((char *)value + field->count_offset);
    char **items = member;
    switch (field->kind) {
    case FIELD_BOOL:
        *(bool *)member = !*(bool *)member;
        break;
    case FIELD_U32:
        *(uint32_t *)member = other_number(mutator, *(uint32_t *)member, 32);
        break;
    case FIELD_U64:
    case FIELD_I64:
    case FIELD_HEX:
        *(uint64_t *)member = other_number(mutator, *(uint64_t *)member, 64);
        break;
    case FIELD_F64:
    case FIELD_MEASURE:
        *(double *)member = other_real(mutator);
        break;
    case FIELD_ENUM:
        *(uint32_t *)member = other_name(mutator, field->names);
        break;
    case FIELD_TEXT:
        *items = other_bytes(mutator, *items, &(uint32_t){*items == NULL ? 0 : strlen(*items)});
        break;
    case FIELD_BYTES:
        *items = other_bytes(mutator, *items, count);
        break;
    case FIELD_STRUCT:
        change_struct(mutator, field->schema, member);
        break;
    case FIELD_LIST:
        if (*count == 0 || below(mutator, 4) == 0)
            change_length(mutator, field->schema, items, count);
        else
            change_struct(mutator, field->schema,
                          *items + below(mutator, *count) * field->schema->size);
        break;
    }
}

/* Changes the cue's message if it has `*type`, or sets that if it is MSG_COUNT. */
static void change_message(struct mutator *mutator, struct cue *cue, enum message_type *type)
{
    struct error error;
    struct message *old = message_decode(cue->message, cue->message_count, &error);
    if (old != NULL && (*type == MSG_COUNT || *type == old->type)) {
        struct message message = *old;
        *type = old->type;
        if (below(mutator, 12) == 0)
            message = (struct message){below(mutator, MSG_COUNT), .envelope = old->envelope};
        if (below(mutator, 12) == 0)
            change_struct(mutator, &envelope_schema, &message.envelope);
        else
            change_struct(mutator, body_schemas[message.type], &message.heartbeat);
        cue_set_message(cue, &message, mutator->arena);
    }
    message_unref(old);
}

/* Peers repeat themselves, so a lie may have to be kept up in every later message of its type. */
static void change_messages(struct mutator *mutator, const struct scene *scene, uint32_t first)
{
    enum message_type type = MSG_COUNT;
    uint32_t end = below(mutator, 3) == 0 ? scene->cues_count : first + 1;
    struct chance same = {chance_next(&mutator->chance)};
    for (uint32_t i = first; i < end; i++)
        change_message(&(struct mutator){same, mutator->arena}, &scene->cues[i], &type);
}

static void change_scene(struct mutator *mutator, struct scene *scene)
{
    if (scene->cues_count == 0 || below(mutator, 6) == 0) {
        change_length(mutator, &cue_schema, (char **)&scene->cues, &scene->cues_count);
        return;
    }
    uint32_t index = below(mutator, scene->cues_count);
    struct cue *cue = &scene->cues[index];
    if (cue->message_count > 0 && below(mutator, 4) > 0)
        change_messages(mutator, scene, index);
    else if (cue->data.present && below(mutator, 3) > 0)
        cue->data.bytes = other_bytes(mutator, cue->data.bytes, &cue->data.bytes_count);
    else
        change_struct(mutator, &cue_schema, cue);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    struct mutator mutator = {{seed}, or_abort(arena_new())};
    struct scene scene;
    struct bytes changed = {0};
    struct error error;
    if (!codec_read(&scene_schema, data, size, &(size_t){0}, &scene, mutator.arena, &error))
        scene = (struct scene){0};
    for (uint32_t left = 1 + below(&mutator, MOST_CHANGES); left > 0; left--)
        change_scene(&mutator, &scene);
    if (codec_write(&scene_schema, &scene, &changed) && changed.size <= max_size) {
        size = changed.size;
        memcpy(data, changed.data, size);
    }
    free(changed.data);
    arena_free(mutator.arena);
    return size;
}

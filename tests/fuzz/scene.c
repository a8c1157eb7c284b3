#include "tests/fuzz/scene.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SPELT = 1024, OFFSET_LIMIT = 64, ZEROS_LIMIT = 1 << 20 };

#define SELF struct bulk
SCHEMA(bulk, PLAIN(present), PLAIN(offset), BYTES(bytes), PLAIN(zeros));
#undef SELF
#define SELF struct cue
SCHEMA(cue, PLAIN(kind), PLAIN(detail), PLAIN(delay_ms), PLAIN(who), BYTES(message),
       STRUCT(data, bulk), STRUCT(rows, bulk));
#undef SELF
#define SELF struct scene
SCHEMA(scene, LIST(setup, cue), LIST(cues, cue));
#undef SELF

/* A peer may rightly ask for a buffer of a model's size. That fails softly here, as it does on a
 * full machine, while xcalloc() of such a size still aborts. */
__attribute__((visibility("default"))) const char *__asan_default_options(void)
{
    return "allocator_may_return_null=1:max_allocation_size_mb=32:quarantine_size_mb=32";
}

void expect(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "expected: %s\n", what);
    abort();
}

int scene_play(const uint8_t *data, size_t size, void (*play)(const struct scene *scene))
{
    struct arena *arena = or_abort(arena_new());
    struct scene scene;
    struct error error;
    if (codec_read(&scene_schema, data, size, &(size_t){0}, &scene, arena, &error))
        play(&scene);
    arena_free(arena);
    return 0;
}

static void destroy(struct buffer *buffer)
{
    free(buffer->bytes);
    free(buffer);
}

struct span bulk_span(const struct bulk *bulk)
{
    if (!bulk->present)
        return (struct span){0};
    struct span span = {xcalloc(1, sizeof(struct buffer)), bulk->offset % OFFSET_LIMIT,
                        bulk->bytes_count + bulk->zeros % ZEROS_LIMIT};
    *span.buffer = (struct buffer){.bytes = xcalloc(span.offset + span.size, 1),
                                   .size = span.offset + span.size,
                                   .fd = -1,
                                   .references = 1,
                                   .destroy = destroy};
    if (bulk->bytes_count > 0)
        memcpy(span_bytes(span), bulk->bytes, bulk->bytes_count);
    return span;
}

struct message *cue_message(const struct cue *cue)
{
    struct error error;
    struct message *message =
        cue->message_count == 0 ? NULL : message_decode(cue->message, cue->message_count, &error);
    if (message != NULL) {
        message->data = bulk_span(&cue->data);
        message->rows = bulk_span(&cue->rows);
    }
    return message;
}

struct bulk bulk_of(struct span span, struct arena *arena)
{
    uint32_t spelt = min_u64(span.size, MAX_SPELT);
    return (struct bulk){.present = span.buffer != NULL,
                         .offset = span.offset % OFFSET_LIMIT,
                         .bytes =
                             or_abort(arena_text(arena, (const char *)span_bytes(span), spelt)),
                         .bytes_count = spelt,
                         .zeros = span.size - spelt};
}

void cue_set_message(struct cue *cue, const struct message *message, struct arena *arena)
{
    struct bytes bytes = {0};
    if (!message_encode(message, &bytes))
        out_of_memory();
    cue->message = or_abort(arena_text(arena, (const char *)bytes.data, bytes.size));
    cue->message_count = bytes.size;
    free(bytes.data);
}

static bool is_inside(struct span span)
{
    size_t size = span.buffer == NULL ? 0 : span.buffer->size;
    return span.offset <= size && span.size <= size - span.offset;
}

void expect_readable(const struct action *action)
{
    struct error error;
    if (action->kind > TO_BROKER)
        return;
    struct message *message = action_message(action, &error);
    expect(message != NULL, "what is sent can be decoded");
    expect(is_inside(action->data) && is_inside(action->rows), "a span lies in its buffer");
    message_unref(message);
}

void expect_all_readable(struct outbox *outbox)
{
    for (struct action *action; (action = outbox_take(outbox)) != NULL; action_free(action))
        expect_readable(action);
}

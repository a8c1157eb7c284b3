#include "cli/tracebacks.h"

#include <string.h>
#include <xxhash.h>

#include "common/util/xalloc.h"

enum {
    HOLD_MS = 1000,
    MOST_HELD = 64 * 1024,
    MOST_FOLLOWING = 16,
    /* After this long, the same text is news again. */
    REPEAT_MS = 60000,
};

static bool starts_with(const char *text, size_t size, const char *prefix)
{
    return size >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

/* That of a SyntaxError has no heading. */
static bool begins_traceback(const char *text, size_t size)
{
    return starts_with(text, size, "Traceback (most recent call last):") ||
           starts_with(text, size, "  File \"");
}

/* The length of the worker's name as in "[n0.1] ", or 0. */
static size_t prefix_length(const char *line, size_t size)
{
    const char *end = line[0] == '[' ? memmem(line, size, "] ", 2) : NULL;
    return end == NULL ? 0 : (size_t)(end - line) + 2;
}

static struct traceback *find(struct tracebacks *tracebacks, uint64_t worker, bool begins)
{
    struct traceback *idle = NULL;
    EACH (traceback, tracebacks, items) {
        if (traceback->held.size == 0 && traceback->following == 0)
            idle = traceback;
        else if (traceback->worker == worker)
            return traceback;
    }
    if (!begins)
        return NULL;
    idle = idle != NULL ? idle : APPEND(tracebacks, items);
    idle->worker = worker;
    return idle;
}

/* A worker that repeats itself is not silenced: it may be printing errors that it has caught. */
static bool is_news(struct tracebacks *tracebacks, const struct traceback *traceback,
                    uint64_t now_ms)
{
    for (const struct shown_text *shown = tracebacks->shown;
         shown < tracebacks->shown + REMEMBERED_TEXTS; shown++)
        if (shown->digest == traceback->digest && shown->worker != traceback->worker &&
            now_ms < shown->at_ms + REPEAT_MS)
            return false;
    tracebacks->shown[tracebacks->next_shown++ % REMEMBERED_TEXTS] =
        (struct shown_text){traceback->digest, traceback->worker, now_ms};
    return true;
}

static void release(struct tracebacks *tracebacks, struct traceback *traceback, bool shows)
{
    if (shows && traceback->held.size > 0)
        tracebacks->show(tracebacks->context, (const char *)traceback->held.data,
                         traceback->held.size);
    free(traceback->held.data);
    traceback->held = (struct bytes){0};
}

void tracebacks_take(struct tracebacks *tracebacks, const char *line, size_t size, uint64_t now_ms)
{
    size_t prefix = prefix_length(line, size);
    const char *text = line + prefix;
    bool begins = prefix > 0 && begins_traceback(text, size - prefix);
    struct traceback *traceback =
        prefix == 0 || prefix == size ? NULL : find(tracebacks, XXH3_64bits(line, prefix), begins);
    if (traceback == NULL) {
        tracebacks->show(tracebacks->context, line, size);
        return;
    }
    if (begins && traceback->held.size == 0)
        *traceback = (struct traceback){traceback->worker, .held_since_ms = now_ms};
    bool follows = traceback->following > 0;
    traceback->digest = XXH3_64bits_withSeed(text, size - prefix, traceback->digest);
    if (!bytes_append(&traceback->held, line, size))
        out_of_memory();
    if (!follows && (begins || text[0] == ' ') && traceback->held.size < MOST_HELD)
        return;
    traceback->following = follows ? traceback->following - 1 : MOST_FOLLOWING;
    release(tracebacks, traceback, is_news(tracebacks, traceback, now_ms));
}

void tracebacks_advance(struct tracebacks *tracebacks, uint64_t now_ms)
{
    EACH (traceback, tracebacks, items) {
        if (now_ms < traceback->held_since_ms + HOLD_MS)
            continue;
        release(tracebacks, traceback, true);
        traceback->following = 0;
    }
    if (now_ms != NEVER)
        return;
    free(tracebacks->items);
    tracebacks->items = NULL;
    tracebacks->items_count = 0;
}

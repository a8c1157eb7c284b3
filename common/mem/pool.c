#include "common/mem/pool.h"

#include <stdlib.h>
#include <utlist.h>

/* Beyond this many idle buffers of the wrong size, a miss frees the least recently used. */
enum { SPARE_BUFFERS = 4 };
/* A pool of varied sizes keeps more, within both of these. */
enum { VARIED_SPARE_BUFFERS = 512 };
#define VARIED_SPARE_BYTES (1024 * MIB)
#define HEADROOM (32 * MIB)

struct pool_entry {
    struct buffer *buffer;
    bool used;
    struct pool_entry *prev, *next;
};

/* Sizes come in eight classes per power of two, so that varying sizes find each other. */
size_t pool_capacity(size_t size)
{
    size_t grain = 4 * KIB;
    while (grain < MIB && grain * 16 <= size)
        grain *= 2;
    return round_up(max_u64(size, 1), grain);
}

static void retire(struct pool *pool, struct pool_entry *entry)
{
    DL_DELETE(pool->entries, entry);
    entry->buffer->retired = true;
    buffer_unkeep(entry->buffer);
    free(entry);
}

static struct pool_entry *take_idle(struct pool *pool, size_t capacity)
{
    struct pool_entry *entry;
    DL_FOREACH (pool->entries, entry) {
        if (entry->buffer->size == capacity && buffer_is_idle(entry->buffer)) {
            DL_DELETE(pool->entries, entry);
            buffer_ref(entry->buffer);
            return entry;
        }
    }
    return NULL;
}

static struct pool_entry *find(const struct pool *pool, size_t size)
{
    struct pool_entry *entry;
    DL_SEARCH_SCALAR(pool->entries, entry, buffer->size, pool_capacity(size));
    return entry;
}

bool pool_has(const struct pool *pool, size_t size)
{
    return find(pool, size) != NULL;
}

static bool has_room(const struct pool *pool, size_t capacity, size_t taken, struct error *error)
{
    uint64_t left = pool->available == NULL ? NEVER : pool->available();
    size_t needed = capacity + min_u64(capacity, HEADROOM);
    return left >= needed - taken ||
           FAIL(error,
                "%zu MiB are needed, and %" PRIu64
                " MiB of memory are left; raise the limit, or run fewer workers there",
                (size_t)divide_up(needed, MIB), (left + taken) / MIB);
}

bool pool_may_fill(const struct pool *pool, const struct buffer *buffer, struct error *error)
{
    size_t unbacked = pool->shared && pool->available != NULL ? buffer_unbacked(buffer) : 0;
    return unbacked < POOL_LOOK_BYTES ||
           has_room(pool, buffer->size, buffer->size - unbacked, error);
}

struct buffer *pool_new_buffer(const struct pool *pool, size_t capacity, bool huge,
                               struct error *error)
{
    struct buffer *buffer = buffer_new_lazy(capacity, error);
    for (size_t at = 0; buffer != NULL && at < capacity; at += POOL_LOOK_BYTES) {
        if (!has_room(pool, capacity, at, error) ||
            !buffer_back(buffer, at, min_u64(at + POOL_LOOK_BYTES, capacity), &huge, error)) {
            buffer_unref(buffer);
            return NULL;
        }
    }
    return buffer;
}

static const struct pool_entry *find_reserved(const struct pool *pool)
{
    return pool->reserved == 0 ? NULL : find(pool, pool->reserved);
}

bool pool_adopt(struct pool *pool, struct buffer *buffer)
{
    struct pool_entry *entry = calloc(1, sizeof *entry);
    if (entry == NULL)
        return false;
    entry->buffer = buffer;
    buffer_keep(buffer);
    DL_PREPEND(pool->entries, entry);
    return true;
}

static struct pool_entry *take_new(struct pool *pool, size_t capacity, struct error *error)
{
    struct pool_entry *entry;
    struct pool_entry *following;
    const struct pool_entry *reserved = find_reserved(pool);
    unsigned spare = 0;
    size_t bytes = 0;
    DL_FOREACH_SAFE (pool->entries, entry, following) {
        if (!buffer_is_idle(entry->buffer) || entry == reserved)
            continue;
        bytes += entry->buffer->size;
        if (++spare > (pool->varied ? VARIED_SPARE_BUFFERS : SPARE_BUFFERS) ||
            (pool->varied && bytes > VARIED_SPARE_BYTES))
            retire(pool, entry);
    }

    if (!has_room(pool, capacity, 0, error))
        return NULL;
    error_set(error, "cannot allocate %zu bytes; free some memory", capacity);
    entry = calloc(1, sizeof *entry);
    if (entry == NULL)
        return NULL;
    entry->buffer = !pool->shared ? buffer_new_private(capacity)
                    : pool->lazy  ? buffer_new_lazy(capacity, error)
                                  : pool_new_buffer(pool, capacity, false, error);
    if (entry->buffer == NULL) {
        free(entry);
        return NULL;
    }
    buffer_keep(entry->buffer);
    return entry;
}

bool pool_take(struct pool *pool, size_t size, struct span *span, struct error *error)
{
    if (size > MAX_BYTES)
        return FAIL(error, "%zu bytes is more than a buffer can hold", size);
    size_t capacity = pool_capacity(max_u64(size, pool->reserved));
    struct pool_entry *entry = take_idle(pool, capacity);
    /* A buffer that was abandoned half filled must not hold on to its memory. */
    if (entry != NULL && pool->lazy && !pool_may_fill(pool, entry->buffer, error)) {
        buffer_unref(entry->buffer);
        DL_PREPEND(pool->entries, entry);
        retire(pool, entry);
        return false;
    }
    if (entry == NULL)
        entry = take_new(pool, capacity, error);
    if (entry == NULL)
        return false;
    entry->used = true;
    DL_PREPEND(pool->entries, entry);
    *span = (struct span){entry->buffer, 0, size};
    return true;
}

void pool_trim(struct pool *pool)
{
    struct pool_entry *entry;
    struct pool_entry *following;
    const struct pool_entry *reserved = find_reserved(pool);
    DL_FOREACH_SAFE (pool->entries, entry, following) {
        bool idle = buffer_is_idle(entry->buffer);
        if (idle && !entry->used && entry != reserved)
            retire(pool, entry);
        else
            entry->used = !idle;
    }
}

void pool_free_idle(struct pool *pool)
{
    struct pool_entry *entry;
    DL_FOREACH (pool->entries, entry)
        entry->used = false;
    pool_trim(pool);
}

void pool_clear(struct pool *pool)
{
    while (pool->entries != NULL)
        retire(pool, pool->entries);
}

#include "worker/io/prefault.h"

#include <sys/mman.h>

#include "common/os/thread.h"

static void *fault_in_pages(void *argument)
{
    struct prefault *prefault = argument;
    struct error error;
    struct buffer *buffer = pool_new_buffer(prefault->pool, prefault->capacity, true, &error);
    /* The pages are mapped in small steps, since each call keeps the program's other threads from
     * mapping memory. */
    for (size_t at = 0; buffer != NULL && at < buffer->size; at += 2 * MIB) {
        size_t size = min_u64(2 * MIB, buffer->size - at);
        if (madvise(buffer->bytes + at, size, MADV_POPULATE_WRITE) != 0)
            for (size_t page = 0; page < size; page += 4 * KIB)
                buffer->bytes[at + page] = 0;
    }
    prefault->buffer = buffer;
    prefault->done = true;
    return NULL;
}

void prefault_finish(struct prefault *prefault, struct pool *pool)
{
    if (!prefault->running)
        return;
    thread_join(prefault->thread, NEVER);
    if (prefault->buffer != NULL)
        pool_adopt(pool, prefault->buffer);
    buffer_unref(prefault->buffer);
    prefault->running = false;
}

void prefault_prepare(struct prefault *prefault, size_t size, struct pool *pool)
{
    if (prefault->done)
        prefault_finish(prefault, pool);
    /* Shares differ a little, and so does the tree as its scalars change. */
    size_t wanted = size < MIB ? 0 : size + 64 * KIB;
    if (prefault->running || wanted == pool->reserved)
        return;
    pool->reserved = wanted;
    prefault->capacity = pool_capacity(wanted);
    prefault->pool = pool;
    if (wanted == 0 || pool_has(pool, wanted))
        return;
    prefault->done = false;
    prefault->running = thread_start(&prefault->thread, fault_in_pages, prefault);
}

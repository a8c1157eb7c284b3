#include "worker/io/prefault.h"

#include <signal.h>
#include <sys/mman.h>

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

/* The program's signals must not land on our thread. */
static void start(struct prefault *prefault)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    prefault->done = false;
    prefault->running = pthread_create(&prefault->thread, NULL, fault_in_pages, prefault) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void prefault_finish(struct prefault *prefault, struct pool *pool)
{
    if (!prefault->running)
        return;
    pthread_join(prefault->thread, NULL);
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
    if (wanted != 0 && !pool_has(pool, wanted))
        start(prefault);
}

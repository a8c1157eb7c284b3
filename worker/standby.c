#include "worker/standby.h"

#include <signal.h>
#include <sys/mman.h>

static void *warm_up(void *argument)
{
    struct standby *standby = argument;
    struct error error;
    struct buffer *buffer = pool_new_buffer(standby->pool, standby->capacity, true, &error);
    /* In pieces, since each call keeps the program's other threads from mapping memory. */
    for (size_t at = 0; buffer != NULL && at < buffer->size; at += 2 * MIB) {
        size_t size = min_u64(2 * MIB, buffer->size - at);
        if (madvise(buffer->bytes + at, size, MADV_POPULATE_WRITE) != 0)
            for (size_t page = 0; page < size; page += 4 * KIB)
                buffer->bytes[at + page] = 0;
    }
    standby->buffer = buffer;
    standby->done = true;
    return NULL;
}

/* The program's signals must not land on our thread. */
static void start(struct standby *standby)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    standby->done = false;
    standby->running = pthread_create(&standby->thread, NULL, warm_up, standby) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void standby_finish(struct standby *standby, struct pool *pool)
{
    if (!standby->running)
        return;
    pthread_join(standby->thread, NULL);
    if (standby->buffer != NULL)
        pool_adopt(pool, standby->buffer);
    buffer_unref(standby->buffer);
    standby->running = false;
}

void standby_prepare(struct standby *standby, struct state *state, uint32_t shares,
                     struct pool *pool)
{
    if (standby->done)
        standby_finish(standby, pool);
    if (standby->running || shares == 0 ||
        (shares == standby->shares && state->tree.entries_count == standby->entries))
        return;
    standby->shares = shares;
    standby->entries = state->tree.entries_count;
    /* Shares differ a little, and so does the tree as its scalars change. */
    size_t size = state_share_size(state, shares);
    pool->reserved = size < MIB ? 0 : size + 64 * KIB;
    standby->capacity = pool_capacity(pool->reserved);
    standby->pool = pool;
    if (pool->reserved != 0 && !pool_has(pool, pool->reserved))
        start(standby);
}

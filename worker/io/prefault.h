/* prefault.h: prefaults a buffer for this worker's share of the next save, or for a joiner's copy.
 *
 * Page faults cost several times as much as the copy, so a short-lived thread takes them ahead of
 * time. */
#ifndef PACE_WORKER_IO_PREFAULT_H
#define PACE_WORKER_IO_PREFAULT_H

#include <pthread.h>

#include "common/mem/pool.h"

/* Zeroed when idle. */
struct prefault {
    bool running;
    atomic_bool done;
    pthread_t thread;
    const struct pool *pool;
    size_t capacity;
    struct buffer *buffer;
};

/* Call between steps, with a size of 0 while no copy is near. A failure is left for the copy itself
 * to find. */
void prefault_prepare(struct prefault *prefault, size_t size, struct pool *pool);

/* Waits for the thread, and gives its buffer to the pool. */
void prefault_finish(struct prefault *prefault, struct pool *pool);

#endif

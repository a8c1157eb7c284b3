/* prefault.h: prefaults a buffer for this worker's share of the next save, or for a joiner's copy.
 *
 * Page faults cost several times as much as the copy, so a short-lived thread takes them ahead of
 * time. */
#ifndef PACE_WORKER_IO_PREFAULT_H
#define PACE_WORKER_IO_PREFAULT_H

#include <pthread.h>

#include "worker/state/state.h"

/* Zeroed when idle. */
struct prefault {
    /* The inputs from which the pool's reservation was last worked out. */
    uint32_t shares, entries;
    bool running;
    atomic_bool done;
    pthread_t thread;
    const struct pool *pool;
    size_t capacity;
    struct buffer *buffer;
};

/* Call between steps. A failure is left for the save itself to find. */
void prefault_prepare(struct prefault *prefault, struct state *state, uint32_t shares,
                      struct pool *pool);

/* Waits for the thread, and gives its buffer to the pool. */
void prefault_finish(struct prefault *prefault, struct pool *pool);

#endif

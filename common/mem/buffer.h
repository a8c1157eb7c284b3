/* buffer.h: reference-counted bulk memory, private or shared between processes.
 *
 * Pools and channels cache buffers by keeping a reference, and look for idle ones when they need
 * to. So dropping a reference never calls back, and is safe on any thread. */
#ifndef PACE_COMMON_MEM_BUFFER_H
#define PACE_COMMON_MEM_BUFFER_H

#include <stdatomic.h>

#include "common/util/error.h"

struct buffer {
    uint8_t *bytes;
    size_t size;
    bool read_only;
    int fd; /* A memfd that another process can map, or -1. */
    atomic_uint references;
    unsigned pool_references; /* How many of the references only cache it for later. */
    bool retired;             /* Its owner will not use it again, so caches should let go. */
    void (*destroy)(struct buffer *buffer);
};

/* A byte range of a buffer, or all zero for none. It holds a reference only where that is said. */
struct span {
    struct buffer *buffer;
    size_t offset, size;
};

/* These return one reference, or NULL without memory. New shared memory is zeroed. */
struct buffer *buffer_new_private(size_t size);
struct buffer *buffer_new_shared(size_t size, struct error *error);

/* Private zeros to read. However many, they take next to no time or memory. */
struct buffer *buffer_new_zeros(size_t size);

/* Shared, but its pages are taken as they are first written. That spreads the cost, and is only
 * for daemons: a lack of memory is then a signal, not an error. */
struct buffer *buffer_new_lazy(size_t size, struct error *error);

/* Takes pages of a lazy buffer now, so that touching them cannot raise SIGBUS. `*huge` asks for
 * huge ones, and is cleared when there are none. The kernel may take long to find those, so they
 * are not for a thread that owes heartbeats or steps. */
bool buffer_back(struct buffer *buffer, size_t from, size_t to, bool *huge, struct error *error);

/* How many bytes of a lazy buffer have no page yet. */
size_t buffer_unbacked(const struct buffer *buffer);

/* Maps another process's shared buffer for reading. Takes `fd`, on failure too. */
struct buffer *buffer_map(int fd, struct error *error);

/* For a process that owes heartbeats: from now on, a thread frees each large shared buffer. */
void buffers_free_in_background(void);

/* Both accept NULL. */
struct buffer *buffer_ref(struct buffer *buffer);
void buffer_unref(struct buffer *buffer);

/* Takes and drops a caching reference. Only for the thread that owns the pools and channels. */
void buffer_keep(struct buffer *buffer);
void buffer_unkeep(struct buffer *buffer);

static inline bool buffer_is_idle(struct buffer *buffer)
{
    return atomic_load(&buffer->references) == buffer->pool_references;
}

static inline uint8_t *span_bytes(struct span span)
{
    return span.buffer == NULL ? NULL : span.buffer->bytes + span.offset;
}

static inline struct span span_slice(struct span span, size_t offset, size_t size)
{
    return (struct span){span.buffer, span.offset + offset, size};
}

static inline struct span span_ref(struct span span)
{
    buffer_ref(span.buffer);
    return span;
}

static inline void span_drop(struct span *span)
{
    buffer_unref(span->buffer);
    *span = (struct span){0};
}

#endif

/* pool.h: a cache of buffers, because faulting in fresh pages costs more than summing in them.
 *
 * State machines get their bulk memory only here. Production gives them a shared pool, and tests a
 * private one, which makes no system call. A zeroed pool is an empty private one. */
#ifndef PACE_COMMON_MEM_POOL_H
#define PACE_COMMON_MEM_POOL_H

#include "common/mem/buffer.h"

struct pool_entry;

struct pool {
    bool shared;
    bool lazy; /* See buffer_new_lazy(). */

    bool varied; /* Requests have many recurring sizes, so the pool keeps more spares. */
    /* Smaller requests are rounded up to this, and trimming spares one such buffer. */
    size_t reserved;
    /* Returns how much memory is left, for an owner that can do without a buffer. Past a cgroup's
     * limit an allocation does not fail: the kernel kills some process. May be NULL. */
    uint64_t (*available)(void);
    struct pool_entry *entries; /* Most recently taken first. */
};

/* Gives `size` bytes with unspecified contents, and a reference to them. */
bool pool_take(struct pool *pool, size_t size, struct span *span, struct error *error);

/* The size of the buffer that a pool uses for `size` bytes. */
size_t pool_capacity(size_t size);

/* Adds a buffer of such a size, with a reference of the pool's own. False without memory. */
bool pool_adopt(struct pool *pool, struct buffer *buffer);

/* Other processes count on the same free memory, so whoever fills a buffer checks it again after
 * this many bytes. */
#define POOL_LOOK_BYTES (4 * MIB)

/* Whether filling the rest of one of the pool's buffers would leave enough memory to go on with. */
bool pool_may_fill(const struct pool *pool, const struct buffer *buffer, struct error *error);

/* A shared buffer with all its pages, for pool_adopt(), or NULL if too little would be left. Any
 * thread may call it. For `huge`, see buffer_back(). */
struct buffer *pool_new_buffer(const struct pool *pool, size_t capacity, bool huge,
                               struct error *error);

bool pool_has(const struct pool *pool, size_t size);

/* Frees buffers that have been idle since the previous call. */
void pool_trim(struct pool *pool);

/* Frees those that are idle now, but for a reserved one. */
void pool_free_idle(struct pool *pool);

/* Buffers in use live on until their last reference is dropped. */
void pool_clear(struct pool *pool);

#endif

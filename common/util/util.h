/* util.h: limits and small helpers that every part uses. */
#ifndef PACE_COMMON_UTIL_UTIL_H
#define PACE_COMMON_UTIL_UTIL_H

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tensors travel and are stored as little-endian bytes"
#endif

#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

/* A time, step or sequence number that never comes. */
#define NEVER UINT64_MAX

enum {
    MAX_NODES = 1024,
    MAX_NODE_WORKERS = 256,
    MAX_SLOTS = 65536,
    MAX_SHARES = 64,
    MAX_DIMENSIONS = 16,
    MAX_NODE_NAME = 63,
    /* Together these keep a spec within one message. */
    MAX_SEGMENTS = 32768,
    MAX_SEGMENT_NAME = 255,
};

/* The largest contribution or state. It leaves room to add sizes without overflow. */
#define MAX_BYTES ((uint64_t)1 << 46)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define PRINTF_LIKE(text, first) __attribute__((format(printf, text, first)))

/* Loops `item` over `owner->list`, whose length is `owner->list_count`. */
#define EACH(item, owner, list)                                                                    \
    for (__auto_type item = (owner)->list;                                                         \
         item != NULL && item != (owner)->list + (owner)->list##_count; item++)

static inline uint64_t min_u64(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t max_u64(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t divide_up(uint64_t value, uint64_t divisor)
{
    return value / divisor + (value % divisor != 0);
}

static inline uint64_t round_up(uint64_t value, uint64_t multiple)
{
    return divide_up(value, multiple) * multiple;
}

/* `items` with room for one more than `count`, or NULL without memory. Capacities are powers of
 * two. */
static inline void *room_for_one_more(void *items, size_t count, size_t size)
{
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? reallocarray(items, max_u64(2 * count, 1), size) : items;
}

#endif

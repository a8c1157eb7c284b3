/* xalloc.h: small allocations for daemons, which abort without memory and are then restarted
 * like after any other death. libpaceline does not link this. */
#ifndef PACE_COMMON_UTIL_XALLOC_H
#define PACE_COMMON_UTIL_XALLOC_H

#include "common/util/util.h"

__attribute__((noreturn)) void out_of_memory(void);

static inline void *or_abort(void *allocation)
{
    if (allocation == NULL)
        out_of_memory();
    return allocation;
}

/* Zeroed, and never NULL, even for no items. */
void *xcalloc(size_t count, size_t size);
void *xmemdup(const void *items, size_t count, size_t size);
char *xformat(const char *format, ...) PRINTF_LIKE(1, 2);

/* Frees `*text` and puts a formatted one in its place. The arguments may include the old one. */
void xreplace(char **text, const char *format, ...) PRINTF_LIKE(2, 3);

/* Returns `items` with room for one more than `count`, zeroed. */
void *xgrow(void *items, size_t count, size_t size);

/* Appends a zeroed item to `owner->list` and is its address. */
#define APPEND(owner, list)                                                                        \
    ((owner)->list = xgrow((owner)->list, (owner)->list##_count, sizeof *(owner)->list),           \
     &(owner)->list[(owner)->list##_count++])

#endif

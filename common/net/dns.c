#include "common/net/dns.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"

struct lookup {
    atomic_uint holders; /* Its owner and its thread. */
    struct address address;
    struct addresses found;
};

static void release(struct lookup *lookup)
{
    if (atomic_fetch_sub(&lookup->holders, 1) == 1)
        free(lookup);
}

static void *resolve(void *argument)
{
    struct lookup *lookup = argument;
    struct error ignored;
    address_resolve_all(&lookup->address, &lookup->found, &ignored);
    release(lookup);
    return NULL;
}

void lookup_begin(struct lookup **lookup, const struct address *address)
{
    pthread_t thread;
    if (*lookup != NULL)
        return;
    *lookup = xcalloc(1, sizeof **lookup);
    (*lookup)->address = *address;
    atomic_init(&(*lookup)->holders, 2);
    if (pthread_create(&thread, NULL, resolve, *lookup) == 0)
        pthread_detach(thread);
    else
        atomic_store(&(*lookup)->holders, 1);
}

bool lookup_has_moved(struct lookup **lookup, struct address *numeric)
{
    if (*lookup == NULL || atomic_load(&(*lookup)->holders) > 1)
        return false;
    const struct addresses *found = &(*lookup)->found;
    bool moved = found->items_count > 0;
    for (uint32_t i = 0; i < found->items_count; i++)
        moved &= strcmp(found->items[i].host, numeric->host) != 0;
    if (moved)
        *numeric = found->items[0];
    lookup_drop(lookup);
    return moved;
}

void lookup_drop(struct lookup **lookup)
{
    if (*lookup != NULL)
        release(*lookup);
    *lookup = NULL;
}

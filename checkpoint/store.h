/* store.h: the checkpoint service's decisions: a request in, answers out.
 *
 * It reaches files only through its disk, and has no socket, clock or thread. After each change it
 * tells the broker everything that it holds. */
#ifndef PACE_STORE_H
#define PACE_STORE_H

#include "checkpoint/disk.h"
#include "common/outbox.h"
#include "common/pool.h"

struct store;

/* Looks through the nodes' folders. It writes to the first, and serves and prunes all. */
struct store *store_new(struct disk *disk, char *const *node_folders, struct pool *pool,
                        struct outbox *outbox);
void store_free(struct store *store);

void store_handle(struct store *store, const struct message *request);

#endif

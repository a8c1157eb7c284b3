/* store.h: the checkpoint service's decisions: a request in, answers out.
 *
 * It reaches files only through its disk, and has no socket, clock or thread. It answers each
 * request with all that it holds, and then with a receipt. */
#ifndef PACE_CHECKPOINT_STORE_STORE_H
#define PACE_CHECKPOINT_STORE_STORE_H

#include "checkpoint/format/disk.h"
#include "common/mem/pool.h"
#include "common/proto/outbox.h"

struct store;

/* Borrows the folders, which end in NULL. It looks through them at its first STAT_CHECK. */
struct store *store_new(struct disk *disk, enum storage_kind kind, char *const *folders,
                        struct pool *pool, struct outbox *outbox);
void store_free(struct store *store);

void store_handle(struct store *store, const struct message *request);

#endif

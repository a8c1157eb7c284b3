/* store.h: the state machine of the checkpoint service, which writes, reads, checks and prunes
 * shares.
 *
 * It reaches files only through its disk, and has no socket, clock or thread. It answers each
 * request with its inventory, and then with a STORE_REPLY. */
#ifndef PACE_CHECKPOINT_STORE_STORE_H
#define PACE_CHECKPOINT_STORE_STORE_H

#include "checkpoint/format/disk.h"
#include "common/mem/pool.h"
#include "common/proto/outbox.h"

struct store;

/* Borrows the folders, which end in NULL. It scans them at its first STAT_CHECK. */
struct store *store_new(struct disk *disk, enum storage_kind kind, char *const *folders,
                        struct pool *pool, struct outbox *outbox);
void store_free(struct store *store);

void store_handle(struct store *store, const struct message *request);

#endif

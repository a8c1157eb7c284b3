/* share_cache.h: a cache of checkpoint shares in memory. It serves a worker that loads, a peer that
 * replicates, and an export. */
#ifndef PACE_BROKER_CHECKPOINT_SHARE_CACHE_H
#define PACE_BROKER_CHECKPOINT_SHARE_CACHE_H

#include "broker/context.h"

struct open_share *shares_find(struct open_share *list, struct share_id id);
struct open_share *shares_open(struct open_share **list, struct share_id id, struct span data);
void shares_close(struct open_share **list, struct open_share *share);
void shares_clear(struct saves *saves);

/* Returns an empty span if the share is not in memory. The span holds no reference. */
struct span shares_in_memory(struct broker *broker, struct share_id id, uint64_t has_frozen);

/* Returns the share if it is in memory. Otherwise starts to read it from a disk, and the status is
 * FRAGMENT_LATER, or FRAGMENT_GONE if no disk here has it. */
struct blob shares_read(struct broker *broker, struct share_id id, uint64_t has_frozen);

/* Caches a share that has been read or fetched. `data` is empty if that failed. */
void shares_on_read(struct broker *broker, struct share_id id, struct span data);

void shares_advance(struct broker *broker);

#endif

/* share_cache.h: shares in memory, for whoever asks: a worker that loads, a peer that makes a copy,
 * or a client. */
#ifndef PACE_CHECKPOINT_SHARE_CACHE_H
#define PACE_CHECKPOINT_SHARE_CACHE_H

#include "broker/context.h"

struct open_share *shares_find(struct open_share *list, struct share_id id);
struct open_share *shares_open(struct open_share **list, struct share_id id, struct span data);
void shares_close(struct open_share **list, struct open_share *share);
void shares_clear(struct saves *saves);
struct span shares_in_memory(struct broker *broker, struct share_id id); /* Or none. */
struct blob shares_read(struct broker *broker, struct share_id id);

void shares_on_read(struct broker *broker, struct share_id id, struct span data); /* Or none. */
void shares_advance(struct broker *broker);

#endif

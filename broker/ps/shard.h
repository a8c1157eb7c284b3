/* shard.h: the work on a server's stripes. It is done in order, so an answer shows exactly the
 * commits that came before it, and a stripe at a time, so a large model delays no heartbeat. */
#ifndef PACE_PS_SHARD_H
#define PACE_PS_SHARD_H

#include "broker/context.h"

uint64_t shard_held(const struct shard *shard);
void shard_keep_only(struct shard *shard, uint64_t stripes);
void shard_forget_sending(struct shard *shard);
void shard_apply(struct shard *shard, struct staged *staged, uint64_t number); /* Takes it. */
void shard_send_stripes(struct shard *shard, uint32_t peer_index, uint64_t stripes,
                        const struct rpc *header);

void shard_answer(struct shard *shard, uint32_t peer_index, struct range stripes,
                  const struct rpc *answer);
void shard_advance(struct broker *broker);

#endif

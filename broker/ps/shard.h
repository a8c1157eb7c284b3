/* shard.h: the queue of work on a server's stripes. It runs in order, so an answer shows exactly
 * the commits that came before it. It runs a stripe at a time, so a large model delays no
 * heartbeat. */
#ifndef PACE_BROKER_PS_SHARD_H
#define PACE_BROKER_PS_SHARD_H

#include "broker/context.h"

/* Returns the stripes that the shard has, as a bit set. */
uint64_t shard_held(const struct shard *shard);

void shard_keep_only(struct shard *shard, uint64_t stripes);

/* Drops the queued sends and answers, but not the updates. */
void shard_forget_sending(struct shard *shard);

/* Queues a push as commit `number`, and takes ownership of `staged`. */
void shard_apply(struct shard *shard, struct staged *staged, uint64_t number);

void shard_send_stripes(struct shard *shard, uint32_t peer_index, uint64_t stripes,
                        const struct rpc *header);

/* Queues the answer to a pull, with what has changed in these stripes. */
void shard_answer(struct shard *shard, uint32_t peer_index, struct range stripes,
                  const struct rpc *answer);

void shard_advance(struct broker *broker);

#endif

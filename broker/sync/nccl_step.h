/* nccl_step.h: a step's sum on the NCCL communicator's GPUs, and what becomes of it; see
 * common/proto/nccl.h. */
#ifndef PACE_SYNC_NCCL_STEP_H
#define PACE_SYNC_NCCL_STEP_H

#include "broker/context.h"

uint32_t nccl_step_choose(struct broker *broker, uint64_t step); /* 0 for shared memory. */
void nccl_step_forget(struct nccl_comm *nccl_comm); /* The offers, since their plan is over. */
void nccl_step_withdraw(struct broker *broker);     /* The workers owe them again. */

/* These two are false for a message that cannot be. */
bool nccl_step_on_ready(struct broker *broker, struct worker *worker,
                        const struct message *message);
bool nccl_step_on_host_chunk(struct broker *broker, struct worker *worker,
                             const struct message *message);
void nccl_step_advance(struct broker *broker);

#endif

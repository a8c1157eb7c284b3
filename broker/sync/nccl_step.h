/* nccl_step.h: a step's reduction among the node's GPUs; see common/proto/nccl.h. The sum stays on
 * the GPUs if nobody else needs it. Otherwise it is copied to the host, for the allreduce between
 * nodes. */
#ifndef PACE_BROKER_SYNC_NCCL_STEP_H
#define PACE_BROKER_SYNC_NCCL_STEP_H

#include "broker/context.h"

/* Returns the number of the communicator that reduces this step, or 0 for shared memory. */
uint32_t nccl_step_choose(struct broker *broker, uint64_t step);

/* Forgets the contributions that are ready on the GPUs. */
void nccl_step_forget(struct nccl_comm *nccl_comm);

/* Does the same after an abort, so that the workers owe those contributions again. */
void nccl_step_withdraw(struct broker *broker);

/* These return false for a message that violates the protocol. */
bool nccl_step_on_ready(struct broker *broker, struct worker *worker,
                        const struct message *message);
bool nccl_step_on_host_chunk(struct broker *broker, struct worker *worker,
                             const struct message *message);

/* Whether the worker is in NCCL, and every rank's GPU has reached the sum. */
bool nccl_step_is_summing(const struct broker *broker, const struct worker *worker);

void nccl_step_advance(struct broker *broker);

#endif

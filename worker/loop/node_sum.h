/* node_sum.h: the two ways to sum workers' contributions inside a node: shared memory and NCCL.
 *
 * The broker chooses one for each step. */
#ifndef PACE_WORKER_LOOP_NODE_SUM_H
#define PACE_WORKER_LOOP_NODE_SUM_H

#include "worker/loop/loop.h"

/* On failure these have set the loop's error, or the GPU's. */
struct node_sum {
    bool (*hand_in)(struct loop *loop, struct contribution *part);

    /* Sets the loop's totals from a RESULT that follows the worker's state. */
    bool (*take)(struct loop *loop, const struct message *result);
};

/* The broker adds them up. */
extern const struct node_sum sum_in_shared_memory;

/* NCCL adds them up on the GPUs, at the broker's commands; see common/proto/nccl.h. */
extern const struct node_sum sum_with_nccl;

/* Whether the message is one of those commands. */
bool nccl_comm_knows(const struct message *message);

/* Works on the command at the head of the inbox, and removes it once it is done. */
enum loop_action nccl_comm_obey(struct loop *loop);

/* Polls an NCCL communicator that is connecting, and tells the broker if memory cannot be
 * pinned. */
void nccl_comm_poll(struct loop *loop);

#endif

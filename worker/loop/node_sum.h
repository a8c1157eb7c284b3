/* node_sum.h: the two ways in which a worker's contributions are added up inside its node. The
 * broker chooses one for each step. */
#ifndef PACE_WORKER_LOOP_NODE_SUM_H
#define PACE_WORKER_LOOP_NODE_SUM_H

#include "worker/loop/loop.h"

/* On failure these have set the loop's error, or the GPU's. */
struct node_sum {
    bool (*hand_in)(struct loop *loop, struct contribution *part);

    /* Makes the loop's totals of a RESULT that follows the worker's state. */
    bool (*take)(struct loop *loop, const struct message *result);
};

/* The broker adds them up. */
extern const struct node_sum sum_in_shared_memory;

/* The NCCL communicator adds them up on its GPUs, at the broker's orders; see common/proto/nccl.h.
 */
extern const struct node_sum sum_with_nccl;

/* Whether it is one of those orders. */
bool nccl_comm_knows(const struct message *message);

/* Works on the order at the head of the inbox, and takes it out once it is done. */
enum loop_action nccl_comm_obey(struct loop *loop);

/* Sees how a communicator that is connecting gets on, and tells of a refusal to pin memory. */
void nccl_comm_poll(struct loop *loop);

#endif

/* nccl_comm.h: forms, aborts and re-forms the NCCL communicator of the node's holders; see
 * common/proto/nccl.h. Steps never wait for it: until it is ready, they are summed in shared
 * memory. */
#ifndef PACE_BROKER_SYNC_NCCL_COMM_H
#define PACE_BROKER_SYNC_NCCL_COMM_H

#include "broker/context.h"

static inline bool nccl_comm_has(const struct nccl_comm *nccl_comm, const struct worker *worker)
{
    return nccl_comm->number != 0 && worker->session.sync.nccl_rank.nccl_comm == nccl_comm->number;
}

/* Aborts the communicator after a failure, and backs off before the next. `culprit` may be NULL. */
void nccl_comm_give_up(struct broker *broker, const struct worker *culprit, const char *cause);

void nccl_comm_on_event(struct broker *broker, struct worker *worker,
                        const struct nccl_event *event);
void nccl_comm_advance(struct broker *broker);
enum sum_kind nccl_comm_sum_kind(const struct broker *broker);

#endif

/* retransmit.h: sending chunks again when a link has lost some.
 *
 * The link notices the loss (broker/transport/loss_detection.h), but not which chunks it was. So
 * the sender repeats every part and sum that the peer may still need, and duplicates are ignored.
 * For this, a node keeps its inputs until it has the whole result, and an owner keeps its sums
 * until every member with slots has them. */
#ifndef PACE_BROKER_ALLREDUCE_RETRANSMIT_H
#define PACE_BROKER_ALLREDUCE_RETRANSMIT_H

#include "broker/allreduce/allreduce.h"

/* Has comm_advance() send `peer` all of that again. */
void comm_rewind(struct comm *comm, uint64_t peer);

#endif

/* merge.h: the allreduce of a merge between nodes; see common/proto/local.h. round.h decides when
 * the node takes part, and with what. */
#ifndef PACE_BROKER_SYNC_MERGE_H
#define PACE_BROKER_SYNC_MERGE_H

#include "broker/context.h"

/* Opens the new plan's comm, unless this node is excluded or nobody has slots. */
void merge_open_comm(struct broker *broker);
void merge_close_comm(struct broker *broker);
void merge_clear(struct broker *broker);

/* Asks `sender` for the node's part, and tells the other nodes. Returns the order's number. */
uint32_t merge_begin(struct broker *broker, const struct worker *sender, bool overlaps);

/* The sender will not answer, so the merge has to be begun again. */
void merge_withdraw(struct broker *broker);

/* Takes part with no steps. */
void merge_abstain(struct broker *broker);

/* Returns false for a DELTA that violates the protocol. */
bool merge_on_delta(struct broker *broker, struct worker *worker, const struct message *message);
void merge_on_begun(struct broker *broker, const struct merge_begun *begun);

/* Advances the allreduce, and logs its result. Returns whether a merge has ended. */
bool merge_advance(struct broker *broker);

static inline bool merge_awaits(const struct broker *broker, const struct worker *worker)
{
    return broker->sync.merge.stage == MERGE_ORDERED && broker->sync.merge.sender == worker->index;
}

/* A fence withdraws the order, but a worker that is stuck must still be seen to be late. */
static inline bool merge_is_held_up_by(const struct broker *broker, const struct worker *worker)
{
    return merge_awaits(broker, worker) || worker->session.sync.round.owes_delta;
}

#endif

/* unmerged.h: how far a worker has gone from its replica's version, with local steps. */
#ifndef PACE_BROKER_REPLICA_UNMERGED_H
#define PACE_BROKER_REPLICA_UNMERGED_H

#include "broker/context.h"

void unmerged_begin_round(struct worker *worker, uint32_t plan);
void unmerged_enter_step(struct worker *worker);
void unmerged_finish_step(struct worker *worker, uint64_t node_steps);

/* The worker goes on training while its steps so far are merged. */
void unmerged_go_on(struct worker *worker);

/* The worker has done no more than so many steps, and enters no other. */
void unmerged_stop_at(struct worker *worker, uint64_t step);

/* Whether the worker has gone on from this very merge, and so keeps its later steps. */
bool unmerged_has_gone_on(const struct replica *replica, struct state_version merged);

/* Has a worker that has missed some of the node's steps load another's state, so that they go on
 * with the same optimizer. Returns true if it is to do so. */
bool unmerged_reload_if_behind(struct broker *broker, struct worker *worker, uint64_t trained_to);

#endif

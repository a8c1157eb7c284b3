/* exit_save.h: saving the whole state here, for those who leave when nobody else may have it: a
 * worker that leaves the loop last, and a worker or node that must go while there is no
 * coordinator.
 *
 * The broker seals such a save itself. A coordinator publishes it if it still stands. */
#ifndef PACE_CHECKPOINT_EXIT_SAVE_H
#define PACE_CHECKPOINT_EXIT_SAVE_H

#include "broker/context.h"

/* Whether the node is leaving, and cannot count on the coordinator to have its state saved. */
bool exit_save_is_forced(const struct broker *broker);

bool exit_save_holds_back(const struct broker *broker,
                          const struct worker *worker);   /* From steps. */
uint64_t locally_saved_step(const struct broker *broker); /* Committed, or copied here. */

/* One exit save is made at a time, for the memory's sake. */
bool exit_save_may_begin(const struct broker *broker, const struct worker *asker);

struct state_version exit_save_withheld(const struct worker *worker); /* Its plan is 0 for none. */
void exit_save_withhold(struct broker *broker, struct worker *worker, struct message *snapshot);

/* Saves the worker's withheld copy if it is `accepted`, and drops it otherwise. */
void exit_save_settle_withheld(struct broker *broker, struct worker *worker, bool accepted);

void exit_save_on_secure(struct broker *broker, struct worker *worker,
                         const struct secure *request);
void exit_save_on_verdict(struct broker *broker, const struct secure *verdict);

/* Tells a worker that has left the loop that it need not wait any longer. */
void exit_save_let_go(struct broker *broker, struct worker *worker);

/* These two are struct mode_ops's operations for a worker that has a replica. */
void exit_save_answer_replica(struct broker *broker, struct worker *worker);

void exit_save_on_leave(struct broker *broker, struct worker *worker, struct leave leave);
bool exit_save_owes_fingerprint(const struct broker *broker, const struct session *session);

/* Returns whether it is to be written. */
bool exit_save_on_snapshot(struct broker *broker, struct worker *worker, struct share_id id,
                           bool made);

bool exit_save_is_done_with(const struct broker *broker, struct share_id id);
void exit_save_advance(struct broker *broker);
bool exit_save_order_replica(struct broker *broker, struct worker *worker);
bool exit_save_is_safe(const struct broker *broker); /* No step would go with this node. */

#endif

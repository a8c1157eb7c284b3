/* exit_save.h: the exit save, a checkpoint of the whole state that one node writes by itself. It is
 * made when the last worker with the state leaves the loop, or when a worker or node must go while
 * there is no coordinator.
 *
 * The broker writes the manifest itself. A coordinator later commits the save if it is still
 * valid. */
#ifndef PACE_BROKER_CHECKPOINT_EXIT_SAVE_H
#define PACE_BROKER_CHECKPOINT_EXIT_SAVE_H

#include "broker/context.h"

/* Whether the node is leaving, and cannot count on the coordinator to have its state saved. */
bool exit_save_is_forced(const struct broker *broker);

/* Whether the worker must start no further step, because it may have to make an exit save. */
bool exit_save_holds_back(const struct broker *broker, const struct worker *worker);

/* Returns the latest step that is committed, or of which this node has made an exit save. */
uint64_t locally_saved_step(const struct broker *broker);

/* Only one exit save is made at a time, because each holds a whole state in memory. */
bool exit_save_may_begin(const struct broker *broker, const struct worker *asker);

/* These give and keep a withheld copy: a snapshot that is saved only if the worker then exits
 * cleanly. The version's plan is 0 if there is none. */
struct state_version exit_save_withheld(const struct worker *worker);
void exit_save_withhold(struct broker *broker, struct worker *worker, struct message *snapshot);

/* Saves the worker's withheld copy if it is `accepted`, and drops it otherwise. */
void exit_save_settle_withheld(struct broker *broker, struct worker *worker, bool accepted);

/* These take a leaving worker's question whether its state is safe, and the coordinator's
 * answer. */
void exit_save_on_secure(struct broker *broker, struct worker *worker,
                         const struct secure *request);
void exit_save_on_verdict(struct broker *broker, const struct secure *verdict);

/* Tells a worker that has left the loop that it need not wait any longer. */
void exit_save_release(struct broker *broker, struct worker *worker);

/* These are `answer_leaver` and `order_exit_save` of struct mode_ops, for a worker with a
 * replica. */
void exit_save_answer_replica(struct broker *broker, struct worker *worker);
bool exit_save_order_replica(struct broker *broker, struct worker *worker);

void exit_save_on_leave(struct broker *broker, struct worker *worker, struct leave leave);
bool exit_save_owes_fingerprint(const struct broker *broker, const struct session *session);

/* Records a worker's snapshot for an exit save, or its failure. Returns whether to write it. */
bool exit_save_on_snapshot(struct broker *broker, struct worker *worker, struct share_id id,
                           bool made);

/* Whether the share may be dropped from memory. */
bool exit_save_is_done_with(const struct broker *broker, struct share_id id);

void exit_save_advance(struct broker *broker);

/* Whether the node can exit without losing a step. */
bool exit_save_is_safe(const struct broker *broker);

#endif

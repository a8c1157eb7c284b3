/* save.h: the broker's part in a sharded checkpoint. It tells workers when to snapshot their
 * shares, and keeps those in memory until the checkpoint is committed. So a failed write can be
 * retried, and another node can fetch the share. The coordinator commits
 * (coord/checkpoint/replication.c). */
#ifndef PACE_BROKER_CHECKPOINT_SAVE_H
#define PACE_BROKER_CHECKPOINT_SAVE_H

#include "broker/context.h"

bool saves_are_due(const struct plan *plan, uint64_t step);
uint64_t saves_committed_step(const struct broker *broker);

/* Returns whether the node skips this save, because too much is still uncommitted. All of its
 * workers get the same answer. */
bool saves_decide_to_skip(struct broker *broker, struct save_id id);

bool saves_is_skipping(const struct broker *broker, uint64_t step);
void saves_ask_if_due(struct broker *broker, struct worker *worker);

/* Whether the save of the job's last state still waits for this worker. */
bool saves_await(const struct broker *broker, const struct worker *worker);

/* Keeps a worker's share in memory, and has it written. */
void saves_write(struct broker *broker, const struct message *message);

/* Given a SNAPSHOT, a DONATION or a NO_SNAPSHOT, returns its share's id, and the problem to report
 * if it has no data. */
struct no_snapshot snapshot_failure(const struct message *message);

void saves_on_failure(struct broker *broker, const struct worker *worker,
                      const struct no_snapshot *failure);

/* These count the snapshots that a worker owes: one more when it is asked, one fewer when it
 * answers. */
void saves_expect_snapshot(struct worker *worker);
void saves_count_snapshot(struct worker *worker);

/* Forgets the snapshots that the worker owes, since it will give none. */
void saves_cancel_orders(struct worker *worker);

/* Takes a SNAPSHOT or a NO_SNAPSHOT that is for a checkpoint. */
void saves_on_snapshot(struct broker *broker, struct worker *worker, struct message *message);

void saves_on_reply(struct broker *broker);
void saves_clear(struct broker *broker);
void saves_advance(struct broker *broker);

/* Whether a save is so near that the worker should take the memory for it, as it begins a step. */
bool saves_are_near(const struct broker *broker, const struct worker *worker);

#endif

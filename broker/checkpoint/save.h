/* save.h: the broker's part in a save: it tells workers when to copy their shares, and keeps those
 * in memory until they are committed. So a failed write is tried again, and another node can take
 * its place. */
#ifndef PACE_CHECKPOINT_SAVE_H
#define PACE_CHECKPOINT_SAVE_H

#include "broker/context.h"

bool saves_are_due(const struct plan *plan, uint64_t step);
uint64_t saves_committed_step(const struct broker *broker);
bool saves_decide_to_skip(struct broker *broker, struct save_id id);
bool saves_is_skipping(const struct broker *broker, uint64_t step);
void saves_ask_if_due(struct broker *broker, struct worker *worker);
bool saves_await(const struct broker *broker,
                 const struct worker *worker); /* For the last state. */

/* Keeps a worker's share in memory, and has it written. */
void saves_write(struct broker *broker, const struct message *message);

/* Of a SNAPSHOT, a DONATION or a NO_SNAPSHOT: which it is of, and the problem in case it has no
 * data. */
struct no_snapshot snapshot_failure(const struct message *message);

void saves_on_failure(struct broker *broker, const struct worker *worker,
                      const struct no_snapshot *failure);

/* The worker has been asked for a snapshot, or has answered. */
void saves_expect_snapshot(struct worker *worker);
void saves_count_snapshot(struct worker *worker);

/* The worker will answer none of the orders that it has. */
void saves_cancel_orders(struct worker *worker);

/* Takes a SNAPSHOT or a NO_SNAPSHOT that is for a checkpoint. */
void saves_on_snapshot(struct broker *broker, struct worker *worker, struct message *message);

void saves_on_reply(struct broker *broker);
void saves_clear(struct broker *broker);
void saves_advance(struct broker *broker);

#endif

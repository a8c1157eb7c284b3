/* donor.h: the serving side of state transfer. It finds results, snapshots of the state and
 * checkpoint shares for workers that are behind, on this node or on another. */
#ifndef PACE_BROKER_REPLICA_DONOR_H
#define PACE_BROKER_REPLICA_DONOR_H

#include "broker/context.h"

void state_copy_clear(struct state_copy *copy);

/* False if it is empty, or leaves out other frozen tensors than those with that digest. */
bool state_copy_serves(const struct state_copy *copy, uint64_t has_frozen);

/* Keeps a snapshot as the node's copy of the state, unless it is invalid or older than the last. */
void donor_keep(struct broker *broker, struct state_version version, struct span snapshot);

/* Has a worker here snapshot a state of at least that step, now or soon. Returns false if none
 * can. */
bool donor_order_copy(struct broker *broker, uint64_t from_step, uint64_t has_frozen);

/* Answers a peer's fetch. The status is FRAGMENT_LATER while the object is being made or read. */
struct blob donor_find(struct broker *broker, const struct fetch *fetch);

void donor_advance(struct broker *broker);

/* Takes a DONATION or a NO_SNAPSHOT that is for a joiner. */
void donor_on_snapshot(struct broker *broker, struct worker *worker, const struct message *message);

void donor_on_session_close(struct broker *broker, const struct worker *worker);

/* Returns why this node makes no snapshot for now, or NULL. */
const char *donor_problem(const struct broker *broker);

/* With local steps: whether a copy is wanted that no worker can make before the next merge. */
bool donor_awaits_merge(const struct broker *broker);

/* With local steps: keeps a copy of the state before the job's last step, to go back to. */
void donor_keep_last_step(struct broker *broker);

#endif

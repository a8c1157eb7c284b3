/* drift.h: compares the fingerprints of the replicas.
 *
 * A replica with a wrong weight feeds wrong gradients to all the others, whichever share of a
 * checkpoint it writes. So a checkpoint is committed only once every holder has been seen to have
 * the same state. Damage sends the job back; see rollback.h. Replicas that only round differently
 * are made equal with a copy now and then. */
#ifndef PACE_COORD_INTEGRITY_DRIFT_H
#define PACE_COORD_INTEGRITY_DRIFT_H

#include "coord/context.h"

void drift_clear(struct drift *drift);

/* Takes the node's fingerprints as votes. */
void drift_on_heartbeat(struct coord *coord, const struct node *node);

/* Forgets which workers should reload, once a plan has been made. */
void drift_clear_reloads(struct coord *coord);

/* Judges each comparison that has a difference, once its votes are in or overdue. */
void drift_advance(struct coord *coord);

/* Whether the state of this step, or of an unsaved one before it, is corrupt. */
bool drift_doubts(const struct coord *coord, uint64_t step);

/* Returns false while a worker that leaves the loop with this state has yet to send its
 * fingerprint. */
bool drift_leavers_have_voted(const struct coord *coord, struct state_version state);

/* Whether at least two workers have left the loop with this state, and agree on it. */
bool drift_leavers_agree(const struct coord *coord, struct state_version state);

/* Whether every holder has been seen to have the state that was saved. */
bool drift_approves(const struct coord *coord, struct save_id id);

#endif

/* pending_batches.h: the batches that an async job had skipped over, and not yet committed, when it
 * was saved.
 *
 * They travel as one more entry of the state, which programs never see. Sync mode gives their
 * samples to its first steps, so each batch still counts once. */
#ifndef PACE_WORKER_STATE_PENDING_BATCHES_H
#define PACE_WORKER_STATE_PENDING_BATCHES_H

#include "common/proto/ps.h"
#include "worker/state/state.h"

/* The batches that are still pending after `step` steps. The result borrows from `pending`. */
struct pending_batches pending_batches_after(const struct pending_batches *pending, uint64_t step);

/* The batch that sync mode computes in that step. */
uint64_t pending_batches_batch(const struct pending_batches *pending, uint64_t step);

/* Takes their entry, if there is one, out of a tree that is arriving. The caller frees the batches.
 */
bool pending_batches_take_out(struct tree *tree, uint64_t step, struct pending_batches *pending,
                              struct error *error);

/* Adds their entry to the state, as its last. */
bool pending_batches_put_in(struct pending_batches pending, struct state *state,
                            struct error *error);

#endif

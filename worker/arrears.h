/* arrears.h: the batches that an async job had passed over when it was saved.
 *
 * They travel as one more entry of the state, which programs never see. Sync mode gives their
 * samples to its first steps, so each batch still counts once. */
#ifndef PACE_ARREARS_H
#define PACE_ARREARS_H

#include "common/async.h"
#include "worker/state.h"

/* Those that are left after `step` steps. It borrows from `arrears`. */
struct arrears arrears_after(const struct arrears *arrears, uint64_t step);

/* The batch that sync mode computes in that step. */
uint64_t arrears_batch(const struct arrears *arrears, uint64_t step);

/* Takes their entry, if there is one, out of a tree that is arriving. The caller frees the batches.
 */
bool arrears_take_out(struct tree *tree, uint64_t step, struct arrears *arrears,
                      struct error *error);

/* Adds their entry to the state, as its last. */
bool arrears_put_in(struct arrears arrears, struct state *state, struct error *error);

#endif

/* frozen.h: the tensors of a state that training leaves alone, such as the base model under LoRA.
 *
 * The program's word that a tensor is frozen only sets it apart. Whether it has changed is told by
 * its digest, which is taken anew for each copy. So a wrong word costs time, and nothing else. But
 * it moves the tensor in the flat buffer, so replicas that differ in it count as different. */
#ifndef PACE_WORKER_STATE_FROZEN_H
#define PACE_WORKER_STATE_FROZEN_H

#include "worker/state/state.h"

/* Marks the tensors as frozen, if `wanted` and they are enough to be worth it, and otherwise not.
 * Returns whether any is. */
bool state_set_frozen_apart(struct state *state, bool wanted);

/* It covers their names, types, shapes and values. 0 if there are none, or no memory. */
uint64_t state_frozen_digest(const struct state *state);

#endif

/* weights.h: which tensors of a state are the trained weights.
 *
 * Only those must stay finite. Other entries may hold an infinity or a NaN on purpose. */
#ifndef PACE_WORKER_STATE_WEIGHTS_H
#define PACE_WORKER_STATE_WEIGHTS_H

#include "worker/state/state.h"

/* A flag for each entry, which the caller frees. NULL without memory. */
bool *weights_find(const struct state *state, const struct spec *spec);

#endif

/* specimen.h: a small job with something of every kind, which targets and their seeds share. */
#ifndef TEST_SPECIMEN_H
#define TEST_SPECIMEN_H

#include "worker/reduce/totals.h"
#include "worker/state/state.h"

extern const struct spec specimen_spec;

/* Adds an entry of each kind. The values are static. */
void specimen_state(struct state *state);

/* What a program does in a slot, and with a result. These take any spec. */
void specimen_compute(struct accumulator *accumulator, uint32_t slot);
void specimen_apply(const struct layout *layout, struct totals totals);

#endif

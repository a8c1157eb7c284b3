/* fingerprint.h: computes the fingerprint of the worker's state; see common/proto/fingerprint.h. */
#ifndef PACE_WORKER_STATE_FINGERPRINT_H
#define PACE_WORKER_STATE_FINGERPRINT_H

#include "common/proto/fingerprint.h"
#include "common/util/codec.h"
#include "worker/state/state.h"

struct check {
    struct fingerprint fingerprint; /* The caller sets its order. */
    struct arena *arena;            /* Holds the fingerprint's parts. The caller frees it. */
    /* Weights that were not finite from the start, such as masks. If NULL, no weight is checked. */
    struct bytes *exemptions;
    bool exempts; /* Such weights are added to `exemptions`, and not reported. */
};

/* With a `share`, also fills that, so that its bytes are read only once. False without memory. */
bool check_state(struct state *state, const struct spec *spec, const struct snapshot *share,
                 struct check *check, struct error *error);

#endif

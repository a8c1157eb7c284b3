/* fingerprint.h: reading the worker's state to make its fingerprint. */
#ifndef PACE_WORKER_STATE_FINGERPRINT_H
#define PACE_WORKER_STATE_FINGERPRINT_H

#include "common/proto/fingerprint.h"
#include "common/util/codec.h"
#include "worker/state/state.h"

struct check {
    struct fingerprint fingerprint; /* Its order is the caller's to set. */
    struct arena *arena;            /* Holds the fingerprint's parts. The caller frees it. */
    /* Weights that were not finite from the start, such as masks. If NULL, none is judged. */
    struct bytes *exemptions;
    bool exempts; /* Those that are found are added to these, and not reported. */
};

/* With a `share`, also fills that, so that its bytes are read only once. False without memory. */
bool check_state(struct state *state, const struct spec *spec, const struct snapshot *share,
                 struct check *check, struct error *error);

#endif

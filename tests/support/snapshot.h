/* snapshot.h: a share of a state, in one call. */
#ifndef TEST_SNAPSHOT_H
#define TEST_SNAPSHOT_H

#include "worker/state/state.h"

/* `out` holds a reference. */
static inline bool state_snapshot(struct state *state, uint32_t share, uint32_t shares,
                                  struct pool *pool, struct span *out, struct error *error)
{
    struct snapshot snapshot;
    bool ok = state_begin_snapshot(state, share, shares, 0, pool, &snapshot, out, error);
    if (ok)
        state_fill_snapshot(state, &snapshot);
    return ok;
}

#endif

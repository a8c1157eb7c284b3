/* owed.h: the passes of earlier steps that no merge has had, because their node was lost or late.
 *
 * They are a part of the state, and every worker works them out alike from the merges. Each is due
 * in one step of the next round, and goes with one slot of that step. Whoever computes that slot
 * computes the owed pass too, so it counts exactly when the slot does. Sync mode does them all in
 * its first step. */
#ifndef PACE_WORKER_STATE_OWED_H
#define PACE_WORKER_STATE_OWED_H

#include "worker/state/pending_batches.h"

/* As it is stored in a state. */
struct owed_pass {
    uint64_t batch; /* The step of the sampler. */
    uint64_t first_slot, end_slot;
    /* Among the step's. A resume may change the slots, so these say what is owed. */
    uint64_t first_sample, end_sample;
};

/* Zeroed when empty. */
struct owed {
    struct owed_pass *passes; /* Oldest first. */
    uint32_t passes_count;
    /* Nodes may do the round's first steps before they know what is owed, so none is due in those.
     */
    bool is_delayed;
};

struct owing_round {
    const struct spec *spec;
    uint64_t from; /* The step of the state that it begins with. */
    bool is_last;  /* It is the job's last step. */
};

/* The passes that are due in one of the round's steps. */
struct range owed_due(const struct owed *owed, struct owing_round round, uint64_t step);

/* The slot that a pass goes with. */
uint32_t owed_slot(const struct spec *spec, uint32_t index);

/* Takes out what a merge has had, and adds what it lacks. `header` is the merge's, and has been
 * checked. False without memory. */
bool owed_update(struct owed *owed, struct owing_round round, const int64_t *header,
                 const struct pending_batches *pending);

/* Checks the untrusted passes of a state, and cuts them to the spec's slots. */
bool owed_fit(struct owed *owed, const struct spec *spec, struct error *error);

void owed_clear(struct owed *owed);

#endif

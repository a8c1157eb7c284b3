/* passes.h: how a worker cuts its run of slots into passes, each of which is one batch for the
 * program.
 *
 * Unless the spec `merges`, each slot is a pass. Otherwise slots are fine, so that they divide
 * evenly among any number of workers, and a worker makes as few passes as a cap allows. */
#ifndef PACE_COMMON_TENSOR_PASSES_H
#define PACE_COMMON_TENSOR_PASSES_H

#include "common/util/range.h"
#include "common/util/schema.h"

/* Zeroed if each slot is a pass, and until a job's first plan. */
struct passes {
    /* The most slots in a pass. It is what a worker had at the job's first start, so that no fault
     * needs more memory. */
    uint32_t largest;
    /* Passes begin at multiples of that, as in a job that began with slots of that size. */
    bool fixed;
};

extern const struct schema passes_schema;

static inline bool passes_equal(struct passes a, struct passes b)
{
    return a.largest == b.largest && a.fixed == b.fixed;
}

/* A worker's slots begin at a multiple of this. */
static inline uint32_t passes_grain(struct passes passes)
{
    return passes.fixed && passes.largest > 0 ? passes.largest : 1;
}

/* BatchNorm cannot normalise one sample. With a cap of 3 or more, no even cut leaves a single slot,
 * and the other ways in which a pass could have one are then avoided too. */
static inline bool passes_avoid_single(struct passes passes)
{
    return !passes.fixed && passes.largest >= 3;
}

/* The first pass of a run of slots that is not empty. */
struct range passes_first(struct passes passes, struct range run);

#endif

/* outer.h: the values that all nodes share between merges, and the outer optimizer that a merge
 * applies to them. The program's own values are reached through its parameters. */
#ifndef PACE_WORKER_LOOP_OUTER_H
#define PACE_WORKER_LOOP_OUTER_H

#include "common/proto/local.h"
#include "common/tensor/merge.h"
#include "worker/loop/parameters.h"

/* Zeroed when empty. */
struct outer {
    const struct parameters *parameters;
    struct merge_layout layout;
    /* These have the segments as a merge lays them out, in `size` bytes. */
    uint8_t *shared;
    uint8_t *kept; /* The program's values when it went on from a merge. NULL until then. */
    uint64_t size;
    float *momentum; /* Of all the weights, end to end. */
    uint64_t weights;
    uint8_t *scratch; /* For any one segment. */
};

/* False without memory. Clear it either way. */
bool outer_init(struct outer *outer, const struct spec *spec, const struct parameters *parameters);
void outer_clear(struct outer *outer);

/* Takes the program's values as the shared ones. */
void outer_adopt(struct outer *outer);
bool outer_differs(const struct outer *outer, bool only_weights);

/* Gives the program the shared values. */
void outer_write(const struct outer *outer);

/* The first keeps the program's values, and is false without memory. The second moves the program's
 * values by as much as the shared ones now differ from those. */
bool outer_keep(struct outer *outer);
void outer_correct(const struct outer *outer);

/* Writes the segments of the node's part of a merge. With `from_kept`, the program's values have
 * yet to be corrected. */
void outer_measure(const struct outer *outer, double weight, bool from_kept, uint8_t *out);

struct outer_step {
    struct outer_settings settings;
    double weight;
    double fraction; /* Of a whole round. */
    bool is_alone;   /* The merge has one node, whose values are then taken as they are. */
    /* Momentum would overshoot an edit, as by pruning. So it is dropped, and the mean is taken. */
    bool is_edited;
};

/* Applies a merge to the shared values. */
void outer_apply(struct outer *outer, const uint8_t *merge, struct outer_step step);

#endif

/* balance.h: gives fewer slots to workers that are steadily slower.
 *
 * Plans assign slots by each worker's slowness. That changes only when the measured times have
 * promised a much shorter step for a while. The wait doubles with each change, so that noise cannot
 * keep the slots moving. A change that does not shorten the step is taken back. */
#ifndef PACE_COORD_POLICY_BALANCE_H
#define PACE_COORD_POLICY_BALANCE_H

#include "coord/context.h"

enum { USUAL_SLOWNESS = 100 };

struct allotment {
    uint16_t slowness; /* The time that the worker takes for a slot. It is never 0. */
    uint32_t slots;
};

uint16_t balance_slowness(const struct node *node, uint32_t index);

/* Divides the slots so that the last worker is done soonest. Each gets at least one, or two if
 * a pass of one is to be avoided, and the first get what is left over. */
void balance_assign(struct allotment *allotments, uint32_t count, uint32_t slots,
                    struct passes passes);

/* Measures the holders now and then, and asks for a new plan if slots should move. */
void balance_advance(struct coord *coord);

#endif

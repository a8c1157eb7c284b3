/* slots.h: assigns the slots of a sync step to workers, and benches the stragglers. */
#ifndef PACE_COORD_PLAN_SLOTS_H
#define PACE_COORD_PLAN_SLOTS_H

#include "coord/context.h"
#include "coord/plan/candidates.h"

/* Sets the plan's slots, holders and shares, and marks the candidates that it has chosen. */
void slots_assign(struct coord *coord, struct candidates *candidates, struct plan *plan);

uint32_t slots_most_holders(const struct spec *spec, const struct plan *plan);

/* Whether every pass should have two slots or more. */
bool slots_come_in_pairs(const struct spec *spec);

#endif

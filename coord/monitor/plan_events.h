/* plan_events.h: the events that tell people what a change of plan means. */
#ifndef PACE_COORD_MONITOR_PLAN_EVENTS_H
#define PACE_COORD_MONITOR_PLAN_EVENTS_H

#include "coord/context.h"

/* Says how the next plan differs from the current one. `from_nothing` says that its state is not a
 * live one. Call this before the head follows that plan. */
void plan_events_emit(struct coord *coord, bool from_nothing, bool rolls_back);

/* Warns once of each node that adds no speed, as every slot has a worker already. */
void plan_events_report_surplus(struct coord *coord);

#endif

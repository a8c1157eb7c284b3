/* triggers.h: when the current plan must be replaced. Lower modules add their own reasons with
 * context_request_change(). */
#ifndef PACE_COORD_PLAN_TRIGGERS_H
#define PACE_COORD_PLAN_TRIGGERS_H

#include "coord/context.h"

/* Whether a change of plan should begin. It concludes a job that has reached its end. */
bool triggers_call_for_change(struct coord *coord);

#endif

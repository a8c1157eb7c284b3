/* init_source.h: chooses the worker that gives the parameter servers a state when they have
 * none. */
#ifndef PACE_COORD_PLAN_INIT_SOURCE_H
#define PACE_COORD_PLAN_INIT_SOURCE_H

#include "coord/context.h"

/* Whether the servers lack a state, and the plan does not name the best worker to give them one. */
bool init_source_needs_change(const struct coord *coord);

/* Names the init source in the plan, and starts a commit log. Returns false if no worker can be
 * it. */
bool init_source_fill(struct coord *coord, struct plan *plan);

#endif

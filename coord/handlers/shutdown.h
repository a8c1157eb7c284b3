/* shutdown.h: after the plan that ends the job, dismisses the nodes, stores the last record, and
 * exits. */
#ifndef PACE_COORD_HANDLERS_SHUTDOWN_H
#define PACE_COORD_HANDLERS_SHUTDOWN_H

#include "coord/context.h"

void shutdown_advance(struct coord *coord);

/* Has the coordinator of a job in a place exit before the job's end, at a moment that suits. */
void shutdown_resign(struct coord *coord);

#endif

/* shutdown.h: after the plan that ends the job, dismisses the nodes, stores the last record, and
 * exits. */
#ifndef PACE_COORD_HANDLERS_SHUTDOWN_H
#define PACE_COORD_HANDLERS_SHUTDOWN_H

#include "coord/context.h"

void shutdown_advance(struct coord *coord);

#endif

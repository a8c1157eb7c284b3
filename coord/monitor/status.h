/* status.h: builds the status that clients and the dashboard show. */
#ifndef PACE_COORD_MONITOR_STATUS_H
#define PACE_COORD_MONITOR_STATUS_H

#include "coord/context.h"

/* The status points into `arena` and the coordinator. With `for_record`, it counts the checkpoints
 * of the revision that is about to be stored, and leaves out what is soon out of date. */
struct status status_build(struct coord *coord, bool for_record, struct arena *arena);

#endif

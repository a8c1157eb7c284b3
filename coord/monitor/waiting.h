/* waiting.h: says whether the job is running or waiting, and what it waits for. */
#ifndef PACE_COORD_MONITOR_WAITING_H
#define PACE_COORD_MONITOR_WAITING_H

#include "coord/context.h"

/* Returns the state that the status shows. `reason` must be empty, and stays so if nothing holds
 * the job up. */
enum job_state waiting_explain(const struct coord *coord, struct strbuf *reason);

#endif

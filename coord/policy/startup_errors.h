/* startup_errors.h: failing the job at once when every worker hits one error before its first step.
 * Such an error is the program's, so restarts would only repeat it. */
#ifndef PACE_COORD_POLICY_STARTUP_ERRORS_H
#define PACE_COORD_POLICY_STARTUP_ERRORS_H

#include "coord/context.h"

void startup_errors_advance(struct coord *coord);

#endif

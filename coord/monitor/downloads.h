/* downloads.h: states and shares on their way to nodes, as the status shows them. */
#ifndef PACE_COORD_MONITOR_DOWNLOADS_H
#define PACE_COORD_MONITOR_DOWNLOADS_H

#include "coord/context.h"

/* Names a holder that the step waits for because it lacks the state. Returns false if there is
 * none. */
bool downloads_explain_wait(const struct coord *coord, struct strbuf *reason);

/* Names a joiner whose download has stalled, if there is one. */
void downloads_explain_stall(const struct coord *coord, struct strbuf *reason);

void downloads_describe(const struct coord *coord, struct status *status, struct arena *arena);

#endif

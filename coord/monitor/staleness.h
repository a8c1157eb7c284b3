/* staleness.h: how stale the committed gradients have been in async mode. The counts outlast the
 * servers. */
#ifndef PACE_COORD_MONITOR_STALENESS_H
#define PACE_COORD_MONITOR_STALENESS_H

#include "coord/context.h"

/* Keeps the counts of a server's commit log, if that is the latest so far. */
void staleness_on_commit_log(struct coord *coord, const struct commit_log *commit_log);

/* It remembers the bound, and changes nothing else. */
struct staleness staleness_describe(struct coord *coord, struct arena *arena);

void staleness_clear(struct staleness_monitor *staleness);

#endif

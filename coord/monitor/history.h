/* history.h: what the dashboard draws: the time series, and each worker's changes of state. */
#ifndef PACE_COORD_MONITOR_HISTORY_H
#define PACE_COORD_MONITOR_HISTORY_H

#include "coord/context.h"

/* Takes the stored time series, which may be NULL. A new run ends the states of the last one's
 * workers. */
void history_init(struct coord *coord, const struct history *stored, bool new_run);

/* Takes a node's metrics. Those of an older plan may be of steps that are no longer valid, and the
 * node will drop them. */
void history_on_heartbeat(struct coord *coord, struct node *node);

/* Cuts off the points of steps that the next plan gives up. Call this before the head follows that
 * plan. */
void history_on_plan(struct coord *coord, bool from_nothing);

/* Stores the state of each of the node's workers, if it has changed. */
void history_on_node(struct coord *coord, struct node *node);

/* Stores the new points now and then. */
void history_advance(struct coord *coord);

/* Fills in the latest value of each metric that the program logs. */
void history_describe(const struct coord *coord, struct status *status, struct arena *arena);

void history_clear(struct history_recorder *history);

#endif

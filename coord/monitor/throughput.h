/* throughput.h: how fast the job goes, whether it has stalled, and the events that show its
 * progress. */
#ifndef PACE_COORD_MONITOR_THROUGHPUT_H
#define PACE_COORD_MONITOR_THROUGHPUT_H

#include "coord/context.h"

/* Emits an event with the latest loss, if one is due. */
void throughput_report_progress(struct coord *coord);

/* Notes that the head has moved. */
void throughput_on_step(struct coord *coord);

/* Call this before the head follows the new plan. */
void throughput_on_plan(struct coord *coord, const struct plan *plan);

/* Whether the current step has taken much longer than those before it. */
bool throughput_is_stalled(const struct coord *coord);

/* Fills in the rates and the time that is left. The status has its state already. */
void throughput_describe(const struct coord *coord, struct status *status);

#endif

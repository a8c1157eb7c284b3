/* goodput.h: the part of the job's time that went into steps that stayed valid.
 *
 * Its clock starts with the first plan, and stops between runs. Heartbeats tell when steps ended. A
 * stretch between two such moments counts in full, unless it has a fault or a stall in it. Then
 * only the usual time of the steps that it gained counts, and steps that were taken back count
 * against it. */
#ifndef PACE_COORD_MONITOR_GOODPUT_H
#define PACE_COORD_MONITOR_GOODPUT_H

#include "coord/context.h"

/* Takes the totals of earlier runs from the history. */
void goodput_restore(struct coord *coord);

void goodput_on_plan(struct coord *coord);

/* Takes a heartbeat that has moved the head. */
void goodput_on_step(struct coord *coord, const struct node *node);

/* Stops the clock when the job ends, and closes any open fault. */
void goodput_close(struct coord *coord);

void goodput_describe(const struct coord *coord, struct status *status);

#endif

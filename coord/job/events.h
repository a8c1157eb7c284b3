/* events.h: the events that people read with `paceline events`. */
#ifndef PACE_COORD_JOB_EVENTS_H
#define PACE_COORD_JOB_EVENTS_H

#include "coord/context.h"

/* Adds the step, the loss and the learning rate, and sends the event to the database. */
void events_emit_full(struct coord *coord, struct event event);

/* The same for an event that has only a text. `node` and `worker` may be NULL. */
void events_emit(struct coord *coord, enum event_kind kind, const char *node, const char *worker,
                 const char *format, ...) PRINTF_LIKE(5, 6);

#endif

/* maps.h: lends the calls of a map to workers, and keeps the values for those that come later. See
 * common/proto/map.h. */
#ifndef PACE_COORD_POLICY_MAPS_H
#define PACE_COORD_POLICY_MAPS_H

#include "coord/context.h"

void maps_clear(struct maps *maps);

/* Keeps the stored maps, or with `forget` has the database drop them. */
void maps_restore(struct coord *coord, const struct message *stored, bool forget);

/* Takes any value that a worker brings, and tells it what to do next. */
void maps_on_ask(struct coord *coord, const struct message *message);

/* Gives the waiters the values of each map that has become durable. */
void maps_on_stored(struct coord *coord);

/* Names a worker that runs a call which the step waits for. Returns false if there is none. */
bool maps_explain_wait(const struct coord *coord, struct strbuf *reason);

#endif

/* servers.h: what the heartbeats say of the parameter servers. plan/mode_ps.c places their
 * shards. */
#ifndef PACE_COORD_MEMBERSHIP_SERVERS_H
#define PACE_COORD_MEMBERSHIP_SERVERS_H

#include "coord/context.h"

/* How many commits a gradient may have missed. */
uint64_t servers_staleness_bound(const struct coord *coord);

/* Whether the node holds any stripe of a valid state. */
bool servers_have_stripes_on(const struct coord *coord, const struct node *node);

/* Whether every stripe is where the current plan wants it, so that the servers take pushes. */
bool servers_are_open(const struct coord *coord);

#endif

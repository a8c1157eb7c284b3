/* heartbeat.h: passes a broker's heartbeat, or its silence, to each module that it concerns. */
#ifndef PACE_COORD_HANDLERS_HEARTBEAT_H
#define PACE_COORD_HANDLERS_HEARTBEAT_H

#include "coord/context.h"

/* It may keep a reference to the message. */
void heartbeat_take(struct coord *coord, struct message *message);

/* Gives up on each node, and on the archive, whose heartbeats have stopped. */
void heartbeat_check_silence(struct coord *coord);

#endif

/* connections.h: which of a link's connections a message takes, and when one is made anew.
 *
 * The main one carries all that must stay in order. Chunks take any that capacity.h allows, and
 * credit has one of its own, so that it never waits behind data.
 *
 * Only a connection that the peer hears is given data. One that it does not hear is dialled again.
 */
#ifndef PACE_BROKER_TRANSPORT_CONNECTIONS_H
#define PACE_BROKER_TRANSPORT_CONNECTIONS_H

#include "broker/transport/link.h"

/* Makes a new main connection. The others follow when they are needed. */
void connections_dial(struct links *links, struct link *link, uint64_t now_ms);

uint32_t connections_choose(const struct link *link, enum message_type type);

/* Whether a message that is sent on it now would wait behind data. */
bool connection_is_busy(const struct link *link, uint32_t connection);

/* Dials and pings. Returns when to call it again. */
uint64_t connections_advance(struct links *links, struct link *link, uint64_t now_ms);

#endif

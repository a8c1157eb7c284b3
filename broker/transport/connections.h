/* connections.h: which of a link's connections a message takes, and when one is made anew.
 *
 * The main one carries all that must stay in order. Chunks take any that capacity.h allows, and
 * credit has one of its own, so that it never waits behind data.
 *
 * Each connection that is in use carries a message now and then, and every envelope says which ones
 * its sender hears. Only those are given data. One that is not heard is dialled again. */
#ifndef PACE_BROKER_TRANSPORT_CONNECTIONS_H
#define PACE_BROKER_TRANSPORT_CONNECTIONS_H

#include "broker/transport/link.h"

/* Makes a new main connection. The others follow when they are needed. */
void connections_dial(struct links *links, struct link *link, uint64_t now_ms);

uint32_t connections_choose(const struct link *link, enum message_type type);

/* Whether a message that is sent on it now would wait behind data. */
bool connection_is_busy(const struct link *link, uint32_t connection);

/* These give an envelope's `hears`, and take the peer's newest. */
uint32_t connections_heard(const struct link *link, uint64_t now_ms);
void connections_on_heard(struct link *link, uint32_t hears, uint64_t now_ms);

/* Dials and pings. Returns when to call it again. */
uint64_t connections_advance(struct links *links, struct link *link, uint64_t now_ms);

#endif

/* hearing.h: whether a link is alive.
 *
 * Each connection that is in use carries a message now and then, so silence means that it is
 * broken. On a slow link one message can take many seconds, so any byte of it counts. Every
 * envelope says which connections its sender hears. */
#ifndef PACE_BROKER_TRANSPORT_HEARING_H
#define PACE_BROKER_TRANSPORT_HEARING_H

#include "broker/transport/link.h"

/* After a protocol error libzmq stops reconnecting without a word. Only a new socket helps. */
enum { REDIAL_MS = 10000 };

/* These record a sign of life: a message, or bytes that are not yet a whole one. */
void links_hear(const struct links *links, struct link *link, const struct envelope *envelope);
void link_hear_bytes(struct link *link, uint32_t connection, uint64_t now_ms);

/* Returns for how long the peer has been silent, beyond what TCP may need to repair a loss. */
uint64_t link_silent_ms(const struct link *link, uint64_t now_ms);

/* The same, in the worse of the two directions. */
uint64_t link_broken_ms(const struct link *link, uint64_t now_ms);

/* Whether the peer has yet to speak, or has been silent for longer than on a healthy link. */
bool link_is_in_doubt(const struct link *link, uint64_t now_ms);

/* This process was frozen for that long, which must not count as the peers' silence. */
void links_discount_absence(struct links *links, uint64_t absence_ms);

/* An envelope's `hears`. */
uint32_t link_hears(const struct link *link, uint64_t now_ms);

static inline bool link_is_heard_on(const struct link *link, uint32_t connection)
{
    return (link->they_hear >> connection & 1) != 0;
}

#endif

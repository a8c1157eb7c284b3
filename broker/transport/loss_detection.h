/* loss_detection.h: how a link finds that messages were lost, as libzmq loses them when it
 * reconnects.
 *
 * A link keeps no copies, so a lost chunk or packet is recovered like this:
 *
 * 1. The receiver finds a gap in a connection's `sent`, and raises `losses` in its own. A sender
 * that gets no credit probes, which also exposes a gap at the very end.
 * 2. At the sender links_receive() returns true, and broker/broker.c calls each mode's `on_loss`.
 * 3. Chunks (broker/allreduce/retransmit.h) and packets (messenger.h) that the peer may still need
 * are sent again.
 *
 * No time-out causes a repeat, so a slow peer is sent nothing twice. */
#ifndef PACE_BROKER_TRANSPORT_LOSS_DETECTION_H
#define PACE_BROKER_TRANSPORT_LOSS_DETECTION_H

#include "broker/transport/link.h"

/* Counts a message of `cost` bytes as seen. Returns whether any before it is missing. */
bool link_find_gap(struct link *link, const struct envelope *envelope, uint64_t cost);

/* Whether the peer has told of a loss that is to be made good now. */
bool link_take_loss(struct link *link, const struct envelope *envelope, uint64_t now_ms);

static inline bool link_owes_repeat(const struct link *link)
{
    return link->has_given_up || link->told_losses > link->repeated_losses;
}

/* Whether to send a PROBE on the connection now. Sets `*next_ms` to when to ask again. */
bool link_take_probe(struct link *link, uint32_t index, uint64_t now_ms, uint64_t *next_ms);

#endif

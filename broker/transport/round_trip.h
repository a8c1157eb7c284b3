/* round_trip.h: a link's round trip without any queue, which sizes its window and its time-outs.
 *
 * Each envelope has its sender's clock, and echoes the other side's, advanced by as long as it was
 * held. So every message is a sample, and the clocks need not agree. */
#ifndef PACE_BROKER_TRANSPORT_ROUND_TRIP_H
#define PACE_BROKER_TRANSPORT_ROUND_TRIP_H

#include "common/proto/message.h"

/* Zeroed until the peer has been heard. */
struct link_round_trip {
    uint64_t their_us, arrived_us; /* Of the envelope that the peer has made last. */
    /* The least samples of this period and of the one before, or 0. */
    uint64_t least_us, least_before_us, period_end_us;
};

/* Returns false for an envelope that a later one has overtaken. */
bool link_round_trip_hear(struct link_round_trip *trip, const struct envelope *envelope,
                          uint64_t now_us);

uint64_t link_round_trip_echo(const struct link_round_trip *trip, uint64_t now_us);

/* 0 while it is unknown. */
uint64_t link_round_trip_us(const struct link_round_trip *trip);

#endif

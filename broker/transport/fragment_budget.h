/* fragment_budget.h: how much of a link's window the fragments of transfers may use.
 *
 * They give way to steps. On an idle link, only enough are in flight to fill it, so that a step
 * finds a short queue. On a link that steps fill, they get half. */
#ifndef PACE_BROKER_TRANSPORT_FRAGMENT_BUDGET_H
#define PACE_BROKER_TRANSPORT_FRAGMENT_BUDGET_H

#include "broker/transport/capacity.h"

struct fragment_budget {
    uint64_t in_flight; /* A fragment may go while fewer bytes than this are in flight. */
    uint64_t earned;    /* Further bytes for fragments: one for each byte of other traffic. */
    uint64_t least_round_trip_ms;
    /* The fragment whose round trip is being timed. Its count is 0 if there is none. */
    uint64_t timed_count, timed_in_flight, timed_at_ms;
};

struct fragment_budget fragment_budget_first(const struct capacity *capacity);

/* Returns the size of the fragment that may be sent now, or 0. */
uint64_t fragment_budget_room(const struct fragment_budget *budget,
                              const struct capacity *capacity);

/* Call these once the capacity has counted the message, or the credit. */
void fragment_budget_on_send(struct fragment_budget *budget, const struct capacity *capacity,
                             const struct message *message, uint64_t now_ms);
void fragment_budget_on_credit(struct fragment_budget *budget, const struct capacity *capacity,
                               uint64_t now_ms);

#endif

#include "broker/transport/fragment_budget.h"

enum {
    FRAGMENTS_IN_FLIGHT = 4,
    /* Fragments may double the round trip, and add this much to it. */
    QUEUE_MS = 100,
    /* A link's first fragment is small, to time the bare round trip. A new TCP connection needs
     * several round trips for a large one, and a queue sized by that would never drain to show the
     * error. */
    FIRST_FRAGMENT = 1024,
};

struct fragment_budget fragment_budget_first(const struct capacity *capacity)
{
    return (struct fragment_budget){capacity_bulk(capacity), .least_round_trip_ms = NEVER};
}

static bool is_untimed(const struct fragment_budget *budget)
{
    return budget->least_round_trip_ms == NEVER && budget->timed_count == 0;
}

uint64_t fragment_budget_room(const struct fragment_budget *budget, const struct capacity *capacity)
{
    uint64_t window = capacity_window(capacity);
    uint64_t in_flight = capacity_in_flight(capacity);
    /* The rest of the window is always left to steps. */
    uint64_t allowed = min_u64(budget->in_flight, window - window / 4);
    uint64_t size = min_u64(budget->in_flight / FRAGMENTS_IN_FLIGHT,
                            is_untimed(budget) ? FIRST_FRAGMENT : capacity->limits.chunk / 2);
    /* If each small message earned a whole fragment, quick steps would fill the window with
     * fragments. */
    return in_flight < window && (in_flight < allowed || budget->earned >= size) ? size : 0;
}

void fragment_budget_on_send(struct fragment_budget *budget, const struct capacity *capacity,
                             const struct message *message, uint64_t now_ms)
{
    if (message->type != MSG_FRAGMENT) {
        budget->earned =
            min_u64(budget->earned + message->data.size, capacity_window(capacity) / 2);
        return;
    }
    budget->earned -= min_u64(budget->earned, message->data.size);
    if (budget->timed_count == 0 && message->data.size > 0 &&
        (is_untimed(budget) || capacity_in_flight(capacity) >= budget->in_flight / 2)) {
        budget->timed_count = capacity->sent;
        budget->timed_in_flight = capacity_in_flight(capacity);
        budget->timed_at_ms = now_ms;
    }
}

/* The bytes that were in flight have taken one round trip, which gives the link's rate. */
void fragment_budget_on_credit(struct fragment_budget *budget, const struct capacity *capacity,
                               uint64_t now_ms)
{
    if (budget->timed_count == 0 || capacity->acknowledged < budget->timed_count)
        return;
    uint64_t round_trip_ms = max_u64(1, now_ms - budget->timed_at_ms);
    budget->least_round_trip_ms = min_u64(budget->least_round_trip_ms, round_trip_ms);
    uint64_t fitting =
        budget->timed_in_flight * (2 * budget->least_round_trip_ms + QUEUE_MS) / round_trip_ms;
    budget->in_flight =
        max_u64(capacity_bulk(capacity),
                min_u64(fitting, min_u64(2 * budget->in_flight, capacity_window(capacity))));
    budget->timed_count = 0;
}

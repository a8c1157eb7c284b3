#include "broker/transport/hearing.h"

enum { REPAIR_TRIPS = 3, DOUBT_MS = 3 * PING_MS };

static uint64_t time_since(uint64_t then_ms, uint64_t now_ms)
{
    return now_ms - min_u64(now_ms, then_ms);
}

/* For how long only the other connections have been heard, if that is longer than a healthy link
 * has it. */
static uint64_t main_lapse_ms(const struct link *link)
{
    uint64_t lapse_ms =
        time_since(link->main_heard_at_ms + link_trips_ms(link, REPAIR_TRIPS), link->heard_at_ms);
    return lapse_ms > DOUBT_MS ? lapse_ms : 0;
}

void link_hear_bytes(struct link *link, uint32_t connection, uint64_t now_ms)
{
    if (connection == MAIN_CONNECTION) {
        uint64_t lapse_ms = main_lapse_ms(link);
        link->main_lapses_ms =
            lapse_ms > 0
                ? min_u64(link->main_lapses_ms + lapse_ms, 2 * (uint64_t)SILENCE_MS)
                : time_since(time_since(link->main_heard_at_ms, now_ms), link->main_lapses_ms);
        link->main_heard_at_ms = now_ms;
    } else if (now_ms >= link->heard_at_ms + DOUBT_MS) {
        /* A silence of the whole link is none of the main connection's. */
        link->main_heard_at_ms += now_ms - link->heard_at_ms;
    }
    link->heard = true;
    link->heard_at_ms = now_ms;
    link->connections[connection].heard_until_ms =
        now_ms + SILENCE_MS + link_trips_ms(link, REPAIR_TRIPS);
}

/* Nothing can take the main connection's place, so a link that long lacks it is broken. */
static void take_hears(struct link *link, uint32_t hears, uint64_t now_ms)
{
    link->they_hear = hears;
    if (link_is_heard_on(link, MAIN_CONNECTION))
        link->main_unheard_since_ms = 0;
    else if (link->main_unheard_since_ms == 0)
        link->main_unheard_since_ms = now_ms;
    bool lacks_main =
        link->main_unheard_since_ms != 0 && now_ms >= link->main_unheard_since_ms + REDIAL_MS;
    if (hears != 0 && !lacks_main)
        link->unheard_since_ms = 0;
    else if (link->unheard_since_ms == 0)
        link->unheard_since_ms = max_u64(now_ms, SILENCE_MS + 1) - SILENCE_MS;
}

void links_hear(const struct links *links, struct link *link, const struct envelope *envelope)
{
    uint64_t now_us = (uint64_t)links->self.at_us;
    link_hear_bytes(link, envelope->connection, now_us / 1000);
    if (!link_round_trip_hear(&link->round_trip, envelope, now_us))
        return;
    link->their_term = envelope->term;
    link->has_coord = envelope->has_coord;
    take_hears(link, envelope->hears, now_us / 1000);
}

uint32_t link_hears(const struct link *link, uint64_t now_ms)
{
    uint32_t hears = 0;
    for (uint32_t index = 0; index < LINK_CONNECTIONS; index++)
        hears |= (uint32_t)(now_ms < link->connections[index].heard_until_ms) << index;
    return hears;
}

/* The peer gets the time to dial the main connection again, but only once: on a path that drops
 * large packets, each new one is heard for a moment. */
uint64_t link_silent_ms(const struct link *link, uint64_t now_ms)
{
    uint64_t lapse_ms = main_lapse_ms(link);
    return max_u64(time_since(link->heard_at_ms + link_trips_ms(link, REPAIR_TRIPS), now_ms),
                   lapse_ms == 0 ? 0 : time_since(SILENCE_MS, link->main_lapses_ms + lapse_ms));
}

uint64_t link_broken_ms(const struct link *link, uint64_t now_ms)
{
    return max_u64(link_silent_ms(link, now_ms),
                   link->unheard_since_ms == 0 ? 0 : time_since(link->unheard_since_ms, now_ms));
}

bool link_is_in_doubt(const struct link *link, uint64_t now_ms)
{
    return !link->heard || link_silent_ms(link, now_ms) > DOUBT_MS;
}

void links_discount_absence(struct links *links, uint64_t absence_ms)
{
    EACH (link, links, items) {
        link->heard_at_ms += absence_ms;
        link->main_heard_at_ms += absence_ms;
        if (link->unheard_since_ms != 0)
            link->unheard_since_ms += absence_ms;
        if (link->main_unheard_since_ms != 0)
            link->main_unheard_since_ms += absence_ms;
        for (uint32_t index = 0; index < LINK_CONNECTIONS; index++)
            if (link->connections[index].heard_until_ms != 0)
                link->connections[index].heard_until_ms += absence_ms;
    }
}

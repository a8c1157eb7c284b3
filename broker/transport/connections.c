#include "broker/transport/connections.h"

#include "broker/transport/hearing.h"

/* For TCP's handshake, ZeroMQ's and CURVE's, and a first message each way. */
enum { DIALLING_TRIPS = 6 };

static uint64_t in_flight(const struct link *link, uint32_t index)
{
    return link->connections[index].sent - link->connections[index].acknowledged;
}

static bool is_ready(const struct link *link, uint32_t index)
{
    return link->connections[index].is_open && link_is_heard_on(link, index);
}

/* The new connection may never come about, so what the old one had is sent again on the others. */
static void give_up(struct links *links, struct link *link, uint32_t index)
{
    struct link_connection *connection = &link->connections[index];
    if (connection->is_open)
        outbox_hang_up(links->outbox, link->peer, index);
    link->has_given_up |= in_flight(link, index) > 0;
    capacity_on_loss(&link->capacity, in_flight(link, index));
    connection->acknowledged = connection->sent;
    connection->is_open = false;
    link->they_hear &= ~(1U << index);
}

/* The first message tells the peer whose connection this is, before any large one is on its way. */
static void dial(struct links *links, struct link *link, uint32_t index, uint64_t now_ms)
{
    if (index != MAIN_CONNECTION)
        give_up(links, link, index);
    outbox_connect(links->outbox, link->peer, index, link->address);
    link->connections[index].is_open = true;
    link->connections[index].dialled_at_ms = now_ms;
    links_send_on(links, link, index, &(struct message){.type = MSG_CREDIT});
}

void connections_dial(struct links *links, struct link *link, uint64_t now_ms)
{
    for (uint32_t index = MAIN_CONNECTION + 1; index < LINK_CONNECTIONS; index++)
        give_up(links, link, index);
    link->unheard_since_ms = 0;
    link->dials++;
    dial(links, link, MAIN_CONNECTION, now_ms);
}

bool connection_is_busy(const struct link *link, uint32_t connection)
{
    return in_flight(link, connection) >= capacity_bulk(&link->capacity);
}

uint32_t connections_choose(const struct link *link, enum message_type type)
{
    uint32_t best = MAIN_CONNECTION;
    if (type == MSG_CREDIT && connection_is_busy(link, best) && is_ready(link, CREDIT_CONNECTION))
        return CREDIT_CONNECTION;
    if (type != MSG_PART && type != MSG_SUM)
        return best;
    for (uint32_t index = best + 1; index < link->capacity.connections; index++)
        if (is_ready(link, index) && in_flight(link, index) < in_flight(link, best))
            best = index;
    return best;
}

static bool is_wanted(const struct link *link, uint32_t index)
{
    if (index == CREDIT_CONNECTION)
        return link->connections[index].is_open || connection_is_busy(link, MAIN_CONNECTION);
    return index < link->capacity.connections || in_flight(link, index) > 0;
}

/* Until the round trip is known, each try is given longer than the last. */
static uint64_t dialling_ms(const struct link *link)
{
    if (link_round_trip_us(&link->round_trip) == 0)
        return min_u64(SILENCE_MS * (uint64_t)link->dials, REDIAL_MS);
    return SILENCE_MS + link_trips_ms(link, DIALLING_TRIPS);
}

static void redial(struct links *links, struct link *link, uint64_t now_ms)
{
    uint64_t dialled_at_ms = link->connections[MAIN_CONNECTION].dialled_at_ms;
    /* TCP backs off for minutes, whereas a new connection finds a healed link at once. */
    if (now_ms >= max_u64(link->heard_at_ms, dialled_at_ms) + dialling_ms(link) ||
        (link->unheard_since_ms != 0 && now_ms >= link->unheard_since_ms + REDIAL_MS))
        connections_dial(links, link, now_ms);
    for (uint32_t index = 0; link->they_hear != 0 && index < LINK_CONNECTIONS; index++) {
        const struct link_connection *connection = &link->connections[index];
        if (connection->is_open && !link_is_heard_on(link, index) &&
            link->heard_at_ms >= connection->dialled_at_ms + dialling_ms(link))
            dial(links, link, index, now_ms);
    }
}

uint64_t connections_advance(struct links *links, struct link *link, uint64_t now_ms)
{
    for (uint32_t index = MAIN_CONNECTION + 1; !links->relayed && index < LINK_CONNECTIONS;
         index++) {
        bool wanted = is_wanted(link, index);
        if (wanted && !link->connections[index].is_open && !link_is_in_doubt(link, now_ms))
            dial(links, link, index, now_ms);
        if (!wanted && link->connections[index].is_open)
            give_up(links, link, index);
    }
    if (now_ms < link->ping_at_ms)
        return link->ping_at_ms;
    if (!links->relayed)
        redial(links, link, now_ms);
    for (uint32_t index = 0; index < LINK_CONNECTIONS; index++) {
        if (link->connections[index].is_open && !link->connections[index].used)
            links_send_on(links, link, index, &(struct message){.type = MSG_CREDIT});
        link->connections[index].used = false;
    }
    return link->ping_at_ms = now_ms + PING_MS;
}

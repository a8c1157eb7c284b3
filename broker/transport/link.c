#include "broker/transport/link.h"

#include <math.h>
#include <stdlib.h>

#include "broker/transport/connections.h"
#include "broker/transport/hearing.h"
#include "broker/transport/loss_detection.h"
#include "common/util/xalloc.h"

/* The window is per node: its links share one network card, and data that waits in their queues
 * falls out of the cache. */
#define NODE_WINDOW (8 * MIB)
#define UNKNOWN_LAG INT64_MIN

enum {
    LEAST_WINDOW_PART = 4,
    CHUNKS_IN_WINDOW = 8,
    WINDOW_GROWTH = 24, /* Far links may together have this many times the node's window. */
    MESSAGE_COST = 512, /* Added to each size, so that the window bounds empty messages too. */
};

void links_clear(struct links *links)
{
    free(links->items);
    links->items = NULL;
    links->items_count = 0;
}

static uint64_t node_window(const struct links *links)
{
    return links->node_window == 0 ? NODE_WINDOW : links->node_window;
}

static uint64_t now_of(const struct links *links)
{
    return (uint64_t)links->self.at_us / 1000;
}

static void restart(const struct links *links, struct link *link, uint64_t sharers)
{
    uint64_t window = node_window(links);
    struct capacity_limits limits = {window / CHUNKS_IN_WINDOW, window, window, 1};
    if (!links->relayed) {
        limits.least_window = window / min_u64(sharers, LEAST_WINDOW_PART);
        limits.largest_window = WINDOW_GROWTH * window / sharers;
        limits.connections =
            (uint32_t)min_u64(DATA_CONNECTIONS, max_u64(1, NODE_CONNECTIONS / sharers));
    }
    capacity_restart(&link->capacity, limits);
    for (uint32_t index = 0; index < LINK_CONNECTIONS; index++) {
        struct link_connection *connection = &link->connections[index];
        connection->sent = connection->acknowledged = connection->probe_at_ms = 0;
        connection->seen = connection->told = 0;
        connection->used = false;
    }
    link->losses = link->told_losses = link->repeated_losses = 0;
    link->repeat_at_ms = link->ping_at_ms = link->budget.earned = link->budget.timed_count = 0;
    link->has_given_up = link->credit_due = false;
    link->since[OLDER] = link->since[NEWER] = (struct arrivals){0};
    link->their_lag_us = UNKNOWN_LAG;
}

static struct link *add_link(struct links *links, uint64_t peer, uint64_t sharers, uint64_t now_ms)
{
    struct link *link = APPEND(links, items);
    *link = (struct link){
        .peer = peer,
        .connections[MAIN_CONNECTION] = {.is_open = true, .heard_until_ms = now_ms + SILENCE_MS},
        .heard_at_ms = now_ms,
        .main_heard_at_ms = now_ms};
    restart(links, link, sharers);
    link->budget = fragment_budget_first(&link->capacity);
    return link;
}

void links_follow(struct links *links, const struct plan *plan, uint64_t now_ms)
{
    struct links old = *links;
    uint64_t sharers = max_u64(plan->nodes_count, 2) - 1;
    EACH (link, &old, items)
        if (plan_find_node(plan, link->peer) == NULL)
            outbox_do(links->outbox, DO_DISCONNECT, link->peer, NULL);
    links->items = NULL;
    links->items_count = 0;
    links->self.plan = plan->number;
    EACH (node, plan, nodes) {
        if (node->incarnation == links->self.sender)
            continue;
        const struct link *before = links_find(&old, node->incarnation);
        struct link *link = add_link(links, node->incarnation, sharers, now_ms);
        if (before != NULL) {
            *link = *before;
            restart(links, link, sharers);
        }
        link->address = node->address;
        if (before == NULL)
            connections_dial(links, link, now_ms);
    }
    links_clear(&old);
}

struct link *links_open(struct links *links, uint64_t peer, uint64_t now_ms)
{
    struct link *link = links_find(links, peer);
    if (link == NULL)
        link = add_link(links, peer, 1, now_ms);
    link->needed_at_ms = now_ms;
    return link;
}

void links_close(struct links *links, struct link *link)
{
    *link = links->items[--links->items_count];
}

struct link *links_find(const struct links *links, uint64_t peer)
{
    EACH (link, links, items)
        if (link->peer == peer)
            return link;
    return NULL;
}

bool link_has_room(const struct link *link)
{
    return capacity_in_flight(&link->capacity) < capacity_window(&link->capacity);
}

uint64_t link_trips_ms(const struct link *link, uint32_t trips)
{
    return trips * link_round_trip_us(&link->round_trip) / 1000;
}

static uint64_t cost_of(const struct message *message)
{
    bool counted = message->type == MSG_PART || message->type == MSG_SUM ||
                   message->type == MSG_PACKET ||
                   (message->type == MSG_FRAGMENT && message->data.size > 0);
    return counted ? MESSAGE_COST + message->data.size : 0;
}

static int64_t lag_us(const struct link *link)
{
    const struct arrivals *recent = &link->since[OLDER];
    double mean = recent->bytes > 0 ? recent->lag_us / recent->bytes : INFINITY;
    return fabs(mean) < 1e18 ? (int64_t)mean : UNKNOWN_LAG;
}

void links_time_arrival(struct links *links, const struct message *message)
{
    const struct envelope *envelope = &message->envelope;
    struct link *link = links_find(links, envelope->sender);
    if (link == NULL || envelope->plan != links->self.plan)
        return;
    double bytes = (double)(MESSAGE_COST + message->data.size);
    for (int i = 0; i < RECENT_MARKS; i++) {
        link->since[i].bytes += bytes;
        link->since[i].lag_us += bytes * ((double)links->self.at_us - (double)envelope->at_us);
    }
    link->their_lag_us = envelope->lag_us;
}

void links_set_mark(struct links *links)
{
    EACH (link, links, items) {
        link->since[OLDER] = link->since[NEWER];
        link->since[NEWER] = (struct arrivals){0};
    }
}

uint64_t link_delay_us(const struct link *link)
{
    if (lag_us(link) == UNKNOWN_LAG || link->their_lag_us == UNKNOWN_LAG)
        return NEVER;
    return (uint64_t)fmax(0, (double)lag_us(link) + (double)link->their_lag_us);
}

void links_send_on(struct links *links, struct link *link, uint32_t index, struct message *message)
{
    struct envelope *envelope = &message->envelope;
    struct link_connection *connection = &link->connections[index];
    uint64_t now_us = (uint64_t)links->self.at_us;
    connection->sent += cost_of(message);
    connection->used = true;
    capacity_on_send(&link->capacity, cost_of(message),
                     message->type == MSG_PART || message->type == MSG_SUM, now_us);
    fragment_budget_on_send(&link->budget, &link->capacity, message, now_of(links));
    /* Credit that waits behind data, or travels with much, is given again by itself. */
    bool gives_credit = message->type == MSG_CREDIT ? index == connections_choose(link, MSG_CREDIT)
                                                    : !connection_is_busy(link, index);
    link->credit_due &= !gives_credit;
    *envelope = links->self;
    for (uint32_t i = 0; i < DATA_CONNECTIONS; i++) {
        envelope->seen[i] = link->connections[i].seen;
        if (gives_credit)
            link->connections[i].told = envelope->seen[i];
    }
    envelope->connection = index;
    envelope->sent = connection->sent;
    envelope->losses = link->losses;
    envelope->lag_us = lag_us(link);
    envelope->echo_us = link_round_trip_echo(&link->round_trip, now_us);
    envelope->hears = link_hears(link, now_of(links));
    envelope->to = links->relayed ? link->peer : 0;
    outbox_send(links->outbox, links->relayed ? TO_RELAY : TO_PEER, link->peer, message);
}

void links_send(struct links *links, struct link *link, struct message *message)
{
    links_send_on(links, link, connections_choose(link, message->type), message);
}

void links_ask_again(struct links *links)
{
    EACH (link, links, items) {
        link->losses++;
        link->credit_due = true;
    }
}

static void take_credit(const struct links *links, struct link *link,
                        const struct envelope *envelope)
{
    uint64_t bytes = 0;
    for (uint32_t index = 0; index < DATA_CONNECTIONS; index++) {
        struct link_connection *connection = &link->connections[index];
        uint64_t seen = envelope->seen[index];
        /* The peer may still count from an earlier relayed link, which this side has closed. */
        if (links->relayed && seen > connection->sent) {
            link->capacity.sent += seen - connection->sent;
            connection->sent = seen;
        }
        if (seen <= connection->acknowledged || seen > connection->sent)
            continue;
        bytes += seen - connection->acknowledged;
        connection->acknowledged = seen;
        connection->probe_at_ms = 0;
    }
    if (bytes == 0)
        return;
    capacity_on_credit(&link->capacity, bytes, link_round_trip_us(&link->round_trip),
                       (uint64_t)links->self.at_us);
    fragment_budget_on_credit(&link->budget, &link->capacity, now_of(links));
}

bool links_receive(const struct links *links, struct link *link, const struct message *message)
{
    const struct envelope *envelope = &message->envelope;
    bool gap = link_find_gap(link, envelope, cost_of(message));
    uint64_t untold = 0;
    for (uint32_t index = 0; index < DATA_CONNECTIONS; index++)
        untold += link->connections[index].seen - link->connections[index].told;
    link->credit_due |= gap || message->type == MSG_PROBE ||
                        (message->type == MSG_FRAGMENT && untold > 0) ||
                        untold >= capacity_bulk(&link->capacity);
    take_credit(links, link, envelope);
    return link_take_loss(link, envelope, now_of(links));
}

uint64_t links_advance(struct links *links, uint64_t now_ms)
{
    uint64_t wake_at = NEVER;
    EACH (link, links, items) {
        wake_at = min_u64(wake_at, connections_advance(links, link, now_ms));
        for (uint32_t index = 0; index < DATA_CONNECTIONS; index++) {
            uint64_t probe_at_ms;
            if (link_take_probe(link, index, now_ms, &probe_at_ms))
                links_send_on(links, link, index, &(struct message){.type = MSG_PROBE});
            wake_at = min_u64(wake_at, probe_at_ms);
        }
        if (link->credit_due)
            links_send(links, link, &(struct message){.type = MSG_CREDIT});
    }
    return wake_at;
}

void links_set_time(struct links *links, uint64_t now_us)
{
    links->self.at_us = (int64_t)now_us;
}

void links_set_coord(struct links *links, uint64_t term, bool has_coord)
{
    links->self.term = term;
    links->self.has_coord = has_coord;
}

void links_set_job(struct links *links, uint64_t job_id)
{
    links->self.job_id = job_id;
}

void links_init(struct links *links, struct links_config config)
{
    *links = (struct links){.outbox = config.outbox,
                            .self.sender = config.sender,
                            .relayed = config.relayed,
                            .node_window = config.node_window};
}

#include "broker/transport/link.h"

#include <math.h>
#include <stdlib.h>

#include "broker/transport/loss_detection.h"
#include "common/util/xalloc.h"

/* The window is per node: its links share one network card, and data that waits in their queues
 * falls out of the cache. */
#define NODE_WINDOW (8 * MIB)
#define UNKNOWN_LAG INT64_MIN

enum {
    /* These divide the node's window. */
    LEAST_WINDOW_PART = 4,
    LEAST_BUDGET_PART = 32,
    LARGEST_FRAGMENT_PART = 16,
    FRAGMENTS_IN_FLIGHT = 4,
    /* Fragments may double the round trip, and add this much to it. */
    QUEUE_MS = 100,
    /* A link's first fragment is small, to time the bare round trip. A new TCP connection needs
     * several round trips for a large one, and a queue sized by that would never drain to show the
     * error. */
    FIRST_FRAGMENT = 1024,
    MESSAGE_COST = 512, /* Added to each size, so that the window bounds empty messages too. */

    PING_MS = 300,
    /* After a protocol error libzmq stops reconnecting without a word. Only a new socket helps. */
    REDIAL_MS = 10000,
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

static struct link *add_link(struct links *links, uint64_t peer, uint64_t sharers, uint64_t now_ms)
{
    struct link *link = APPEND(links, items);
    *link = (struct link){
        .peer = peer,
        .window = node_window(links) / min_u64(max_u64(sharers, 1), LEAST_WINDOW_PART),
        .budget = {node_window(links) / LEAST_BUDGET_PART, .least_round_trip_ms = NEVER},
        .heard_at_ms = now_ms,
        .their_lag_us = UNKNOWN_LAG};
    return link;
}

/* The first message tells the peer whose connection this is, before any large one is on its way. */
static void dial(struct links *links, struct link *link, uint64_t now_ms)
{
    outbox_do(links->outbox, DO_CONNECT, link->peer, link->address);
    link->dialled_at_ms = now_ms;
    link->unheard_since_ms = 0;
    links_send(links, link, &(struct message){.type = MSG_CREDIT});
}

void links_follow(struct links *links, const struct plan *plan, uint64_t now_ms)
{
    struct links old = *links;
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
        struct link *link = add_link(links, node->incarnation, plan->nodes_count - 1, now_ms);
        link->address = node->address;
        if (before == NULL) {
            dial(links, link, now_ms);
            continue;
        }
        link->heard = before->heard;
        link->heard_at_ms = before->heard_at_ms;
        link->their_term = before->their_term;
        link->has_coord = before->has_coord;
        link->dialled_at_ms = before->dialled_at_ms;
        link->unheard_since_ms = before->unheard_since_ms;
        link->budget.in_flight = before->budget.in_flight;
        link->budget.least_round_trip_ms = before->budget.least_round_trip_ms;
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

static uint64_t in_flight(const struct link *link)
{
    return link->sent - link->acknowledged;
}

bool link_has_room(const struct link *link)
{
    return in_flight(link) < link->window;
}

static bool is_untimed(const struct fragment_budget *budget)
{
    return budget->least_round_trip_ms == NEVER && budget->timed_count == 0;
}

uint64_t links_room_for_fragment(const struct links *links, const struct link *link)
{
    const struct fragment_budget *budget = &link->budget;
    /* The rest of the window is always left to steps. */
    uint64_t allowed = min_u64(budget->in_flight, link->window - link->window / 4);
    uint64_t size =
        min_u64(budget->in_flight / FRAGMENTS_IN_FLIGHT,
                is_untimed(budget) ? FIRST_FRAGMENT : node_window(links) / LARGEST_FRAGMENT_PART);
    /* If each small message earned a whole fragment, quick steps would fill the window with
     * fragments. */
    return link_has_room(link) && (in_flight(link) < allowed || budget->earned >= size) ? size : 0;
}

static void charge_budget(const struct links *links, struct link *link,
                          const struct message *message)
{
    struct fragment_budget *budget = &link->budget;
    if (message->type != MSG_FRAGMENT) {
        budget->earned = min_u64(budget->earned + message->data.size, link->window / 2);
        return;
    }
    budget->earned -= min_u64(budget->earned, message->data.size);
    if (budget->timed_count == 0 && message->data.size > 0 &&
        (is_untimed(budget) || in_flight(link) >= budget->in_flight / 2)) {
        budget->timed_count = link->sent;
        budget->timed_in_flight = in_flight(link);
        budget->timed_at_ms = now_of(links);
    }
}

/* The bytes that were in flight have taken one round trip, which gives the link's rate. */
static void resize_budget(const struct links *links, struct link *link)
{
    struct fragment_budget *budget = &link->budget;
    if (budget->timed_count == 0 || link->acknowledged < budget->timed_count)
        return;
    uint64_t round_trip_ms = max_u64(1, now_of(links) - budget->timed_at_ms);
    budget->least_round_trip_ms = min_u64(budget->least_round_trip_ms, round_trip_ms);
    uint64_t fitting =
        budget->timed_in_flight * (2 * budget->least_round_trip_ms + QUEUE_MS) / round_trip_ms;
    budget->in_flight = max_u64(node_window(links) / LEAST_BUDGET_PART,
                                min_u64(fitting, min_u64(2 * budget->in_flight, link->window)));
    budget->timed_count = 0;
}

void link_hear(struct link *link, const struct envelope *envelope, uint64_t now_ms)
{
    link->heard = true;
    link->heard_at_ms = now_ms;
    if (envelope != NULL) {
        link->their_term = envelope->term;
        link->has_coord = envelope->has_coord;
    }
    if (envelope != NULL && !envelope->deaf)
        link->unheard_since_ms = 0;
    else if (envelope != NULL && link->unheard_since_ms == 0)
        link->unheard_since_ms = max_u64(now_ms, SILENCE_MS + 1) - SILENCE_MS;
}

static uint64_t unheard_ms(const struct link *link, uint64_t now_ms)
{
    return link->unheard_since_ms == 0 ? 0 : now_ms - min_u64(now_ms, link->unheard_since_ms);
}

uint64_t link_broken_ms(const struct link *link, uint64_t now_ms)
{
    return max_u64(now_ms - link->heard_at_ms, unheard_ms(link, now_ms));
}

bool link_is_in_doubt(const struct link *link, uint64_t now_ms)
{
    return !link->heard || now_ms - link->heard_at_ms > 3 * (uint64_t)PING_MS;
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

void links_send(struct links *links, struct link *link, struct message *message)
{
    link->sent += cost_of(message);
    charge_budget(links, link, message);
    link->told = link->seen;
    link->credit_due = false;
    link->used = true;
    message->envelope = links->self;
    message->envelope.sent = link->sent;
    message->envelope.seen = link->seen;
    message->envelope.losses = link->losses;
    message->envelope.lag_us = lag_us(link);
    message->envelope.deaf = now_of(links) >= link->heard_at_ms + SILENCE_MS;
    message->envelope.to = links->relayed ? link->peer : 0;
    outbox_send(links->outbox, links->relayed ? TO_RELAY : TO_PEER, link->peer, message);
}

void links_ask_again(struct links *links)
{
    EACH (link, links, items) {
        link->losses++;
        link->credit_due = true;
    }
}

bool links_receive(const struct links *links, struct link *link, const struct message *message)
{
    const struct envelope *envelope = &message->envelope;
    bool gap = link_find_gap(link, envelope, cost_of(message));
    /* Credit queues behind our own data, so it is given early. */
    link->credit_due |= gap || message->type == MSG_PROBE ||
                        (message->type == MSG_FRAGMENT && link->seen > link->told) ||
                        link->seen - link->told >= link->window / 4;
    /* The peer may still count from an earlier relayed link, which this side has closed. */
    if (links->relayed)
        link->sent = max_u64(link->sent, envelope->seen);
    if (envelope->seen > link->acknowledged && envelope->seen <= link->sent) {
        link->acknowledged = envelope->seen;
        link->probe_at_ms = 0;
        resize_budget(links, link);
    }
    return link_take_loss(link, envelope, now_of(links));
}

static uint64_t keep_alive(struct links *links, struct link *link, uint64_t now_ms)
{
    if (now_ms < link->ping_at_ms)
        return link->ping_at_ms;
    /* TCP backs off for minutes, whereas a new connection finds a healed link at once. */
    bool silent = now_ms - max_u64(link->heard_at_ms, link->dialled_at_ms) >= SILENCE_MS;
    if (!links->relayed && (silent || unheard_ms(link, now_ms) >= REDIAL_MS))
        dial(links, link, now_ms);
    if (!link->used)
        links_send(links, link, &(struct message){.type = MSG_CREDIT});
    link->used = false;
    return link->ping_at_ms = now_ms + PING_MS;
}

uint64_t links_advance(struct links *links, uint64_t now_ms)
{
    uint64_t wake_at = NEVER;
    EACH (link, links, items) {
        uint64_t probe_at_ms;
        if (link_take_probe(link, now_ms, &probe_at_ms))
            links_send(links, link, &(struct message){.type = MSG_PROBE});
        wake_at = min_u64(wake_at, probe_at_ms);
        wake_at = min_u64(wake_at, keep_alive(links, link, now_ms));
        if (link->credit_due)
            links_send(links, link, &(struct message){.type = MSG_CREDIT});
    }
    return wake_at;
}

void links_discount_absence(struct links *links, uint64_t absence_ms)
{
    EACH (link, links, items) {
        link->heard_at_ms += absence_ms;
        if (link->unheard_since_ms != 0)
            link->unheard_since_ms += absence_ms;
    }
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

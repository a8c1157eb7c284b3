#include "broker/links.h"

#include <math.h>
#include <stdlib.h>

#include "common/must.h"

/* A node's links share one network card, and what waits in their queues falls out of the cache. */
#define NODE_WINDOW (8 * MIB)
#define LEAST_WINDOW (2 * MIB)
#define UNKNOWN_LAG INT64_MIN

enum {
    MESSAGE_COST = 512, /* So that empty messages are counted and bounded too. */
    PROBE_MS = 100,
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

static void dial(struct links *links, struct link *link, uint64_t now_ms)
{
    outbox_do(links->outbox, DO_CONNECT, link->peer, link->address);
    link->dialled_at_ms = now_ms;
}

void links_follow(struct links *links, const struct plan *plan, uint64_t now_ms)
{
    struct links old = *links;
    EACH (link, &old, items)
        if (plan_find_node(plan, link->peer) == NULL)
            outbox_do(links->outbox, DO_DISCONNECT, link->peer, NULL);
    *links = (struct links){.outbox = old.outbox, .self = old.self};
    links->self.plan = plan->number;
    EACH (node, plan, nodes) {
        if (node->incarnation == links->self.sender)
            continue;
        const struct link *before = links_find(&old, node->incarnation);
        struct link *link = APPEND(links, items);
        *link = (struct link){
            .peer = node->incarnation,
            .address = node->address,
            .window = max_u64(LEAST_WINDOW, NODE_WINDOW / max_u64(1, plan->nodes_count - 1)),
            .heard_at_ms = now_ms,
            .their_lag_us = UNKNOWN_LAG};
        if (before == NULL) {
            dial(links, link, now_ms);
            continue;
        }
        link->heard = before->heard;
        link->heard_at_ms = before->heard_at_ms;
        link->dialled_at_ms = before->dialled_at_ms;
    }
    links_clear(&old);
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
    return link->sent - link->acknowledged < link->window;
}

bool link_is_in_doubt(const struct link *link, uint64_t now_ms)
{
    return !link->heard || now_ms - link->heard_at_ms > 3 * (uint64_t)PING_MS;
}

/* Fetches are paced and repeated by whoever asks, so they cost nothing here. */
static uint64_t cost_of(const struct message *message)
{
    bool counted =
        message->type == MSG_PART || message->type == MSG_SUM || message->type == MSG_LETTER;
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
    link->told = link->seen;
    link->credit_due = false;
    link->used = true;
    message->envelope = links->self;
    message->envelope.sent = link->sent;
    message->envelope.seen = link->seen;
    message->envelope.losses = link->losses;
    message->envelope.lag_us = lag_us(link);
    outbox_send(links->outbox, TO_PEER, link->peer, message);
}

void links_ask_again(struct links *links)
{
    EACH (link, links, items) {
        link->losses++;
        link->credit_due = true;
    }
}

bool link_receive(struct link *link, const struct message *message)
{
    const struct envelope *envelope = &message->envelope;
    bool gap = envelope->sent > link->seen + cost_of(message);
    link->losses += gap;
    link->seen = max_u64(link->seen, envelope->sent);
    /* Credit queues behind our own data, so it is given early. */
    link->credit_due |=
        gap || message->type == MSG_PROBE || link->seen - link->told >= link->window / 4;
    if (envelope->seen > link->acknowledged && envelope->seen <= link->sent) {
        link->acknowledged = envelope->seen;
        link->probe_at_ms = 0;
    }
    bool lost = envelope->losses > link->their_losses;
    link->their_losses = (uint32_t)max_u64(link->their_losses, envelope->losses);
    return lost;
}

static uint64_t watch(struct links *links, struct link *link, uint64_t now_ms)
{
    if (link->sent == link->acknowledged)
        return NEVER;
    if (link->probe_at_ms == 0) {
        link->probe_at_ms = now_ms + PROBE_MS;
        link->redial_at_ms = now_ms + REDIAL_MS;
    }
    if (now_ms >= link->redial_at_ms) {
        dial(links, link, now_ms);
        link->redial_at_ms = now_ms + REDIAL_MS;
    }
    if (now_ms >= link->probe_at_ms) {
        links_send(links, link, &(struct message){.type = MSG_PROBE});
        link->probe_at_ms = now_ms + PROBE_MS;
    }
    return link->probe_at_ms;
}

static uint64_t keep_alive(struct links *links, struct link *link, uint64_t now_ms)
{
    if (now_ms < link->ping_at_ms)
        return link->ping_at_ms;
    /* TCP backs off for minutes, and a new connection finds a healed link at once. */
    if (now_ms - max_u64(link->heard_at_ms, link->dialled_at_ms) >= SILENCE_MS)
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
        wake_at = min_u64(wake_at, watch(links, link, now_ms));
        wake_at = min_u64(wake_at, keep_alive(links, link, now_ms));
        if (link->credit_due)
            links_send(links, link, &(struct message){.type = MSG_CREDIT});
    }
    return wake_at;
}

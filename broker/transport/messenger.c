#include "broker/transport/messenger.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/transport/link.h"
#include "common/util/assert.h"
#include "common/util/xalloc.h"

#define FRAGMENT_SIZE (1 * MIB)
#define MOST_UNCONFIRMED (16 * MIB)
#define OWN_BYTES_PER_TURN (4 * MIB)

enum {
    /* Most receipts ride along with a packet before this. */
    ACK_MS = 50,
    /* If each loss in a burst had the burst sent again, the repeats would multiply. */
    REPEAT_MS = 10,
};

struct queued {
    struct packet packet;
    struct arena *arena;
    struct span data; /* Holds a reference. */
    bool ends_payload;
    struct queued *prev, *next;
};

void messenger_init(struct messenger *messenger, struct links *links, struct packet_address address,
                    struct handler handler)
{
    ASSERT(messenger->queues_count == 0);
    *messenger = (struct messenger){links, address, handler};
}

void messenger_add_peer(struct messenger *messenger, uint64_t peer)
{
    *APPEND(messenger, queues) = (struct peer_queue){.peer = peer, .ack_at_ms = NEVER};
}

static void discard(struct queued *queued)
{
    arena_free(queued->arena);
    span_drop(&queued->data);
    free(queued);
}

static void discard_all(struct queued *list)
{
    struct queued *queued;
    struct queued *following;
    DL_FOREACH_SAFE (list, queued, following)
        discard(queued);
}

void messenger_clear(struct messenger *messenger)
{
    EACH (peer_index, messenger, queues) {
        discard_all(peer_index->payloads);
        discard_all(peer_index->packets);
    }
    free(messenger->queues);
    *messenger = (struct messenger){0};
}

static struct queued *wrap(struct packet packet, struct span data)
{
    struct queued *queued = xcalloc(1, sizeof *queued);
    *queued = (struct queued){packet, or_abort(arena_new()), span_ref(data)};
    if (!schema_own(&packet_schema, &queued->packet, queued->arena))
        out_of_memory();
    return queued;
}

static void enqueue(struct peer_queue *peer_index, struct queued *queued)
{
    queued->packet.number = ++peer_index->numbered;
    DL_APPEND(peer_index->packets, queued);
    peer_index->packets_count++;
    peer_index->bytes += queued->data.size;
    if (peer_index->unsent == NULL)
        peer_index->unsent = queued;
}

static struct queued *dequeue(struct peer_queue *peer_index)
{
    struct queued *first = peer_index->packets;
    if (peer_index->unsent == first)
        peer_index->unsent = first->next;
    DL_DELETE(peer_index->packets, first);
    peer_index->packets_count--;
    peer_index->bytes -= first->data.size;
    return first;
}

void messenger_send(struct messenger *messenger, uint32_t peer_index, struct packet packet)
{
    enqueue(&messenger->queues[peer_index], wrap(packet, (struct span){0}));
}

void messenger_send_payload(struct messenger *messenger, uint32_t peer_index, struct packet header,
                            struct span data)
{
    struct queued *payload = wrap(header, data);
    payload->ends_payload = true;
    DL_APPEND(messenger->queues[peer_index].payloads, payload);
}

void messenger_cancel(struct messenger *messenger, uint64_t group)
{
    struct queued *payload;
    struct queued *following;
    EACH (peer_index, messenger, queues) {
        DL_FOREACH_SAFE (peer_index->payloads, payload, following) {
            if (payload->packet.group != group)
                continue;
            DL_DELETE(peer_index->payloads, payload);
            discard(payload);
        }
    }
}

static void cut_fragment(struct peer_queue *peer_index)
{
    struct queued *payload = peer_index->payloads;
    if (payload->data.size <= FRAGMENT_SIZE) {
        DL_DELETE(peer_index->payloads, payload);
        enqueue(peer_index, payload);
        return;
    }
    enqueue(peer_index, wrap(payload->packet, span_slice(payload->data, 0, FRAGMENT_SIZE)));
    payload->packet.offset += FRAGMENT_SIZE;
    payload->data = span_slice(payload->data, FRAGMENT_SIZE, payload->data.size - FRAGMENT_SIZE);
}

static void confirm(const struct messenger *messenger, struct queued *queued)
{
    if (queued->ends_payload)
        messenger->handler.confirm(messenger->handler.context, &queued->packet);
    discard(queued);
}

static struct peer_queue *find_peer_index(const struct messenger *messenger, uint64_t peer)
{
    EACH (peer_index, messenger, queues)
        if (peer_index->peer == peer)
            return peer_index;
    return NULL;
}

void messenger_receive(struct messenger *messenger, const struct message *message, uint64_t now_ms)
{
    const struct packet *packet = &message->packet;
    struct peer_queue *peer_index = find_peer_index(messenger, message->envelope.sender);
    if (peer_index == NULL)
        return;
    while (peer_index->packets != NULL && peer_index->packets->packet.number <= packet->acked)
        confirm(messenger, dequeue(peer_index));
    /* After a gap, the link has the sender start again from the first that we lack. */
    if (packet->number != peer_index->acked + 1)
        return;
    peer_index->acked++;
    bool awaited = packet->kind == PACKET_DATA || packet->kind == PACKET_SENT ||
                   message->data.size == FRAGMENT_SIZE;
    peer_index->ack_at_ms = min_u64(peer_index->ack_at_ms, awaited ? now_ms : now_ms + ACK_MS);
    messenger->handler.take(messenger->handler.context, (uint32_t)(peer_index - messenger->queues),
                            packet, message->data);
}

void messenger_rewind(struct messenger *messenger, uint64_t peer)
{
    struct peer_queue *peer_index = find_peer_index(messenger, peer);
    if (peer_index == NULL)
        return;
    peer_index->lost = true;
    if (peer_index->acked > 0)
        peer_index->ack_at_ms = 0;
}

/* False if there was nothing. */
static bool hand_over(struct messenger *messenger, struct peer_queue *peer_index)
{
    bool any = false;
    for (uint64_t bytes = 0;; any = true) {
        if (peer_index->packets == NULL && peer_index->payloads != NULL &&
            bytes < OWN_BYTES_PER_TURN)
            cut_fragment(peer_index);
        if (peer_index->packets == NULL)
            return any;
        struct queued *queued = dequeue(peer_index);
        bytes += queued->data.size;
        messenger->handler.take(messenger->handler.context,
                                (uint32_t)(peer_index - messenger->queues), &queued->packet,
                                queued->data);
        confirm(messenger, queued);
    }
}

static void transmit(const struct messenger *messenger, struct peer_queue *peer_index,
                     struct link *link, struct packet packet, struct span data)
{
    packet.address = messenger->address;
    packet.acked = peer_index->acked;
    peer_index->ack_at_ms = NEVER;
    links_send(messenger->links, link,
               &(struct message){MSG_PACKET, .packet = packet, .data = data});
}

static void empty_queue(const struct messenger *messenger, struct peer_queue *peer_index,
                        struct link *link, uint64_t now_ms)
{
    if (peer_index->lost && now_ms >= peer_index->repeat_at_ms) {
        peer_index->unsent = peer_index->packets;
        peer_index->lost = false;
        peer_index->repeat_at_ms = now_ms + REPEAT_MS;
    }
    for (;;) {
        if (peer_index->unsent == NULL && peer_index->payloads != NULL && link_has_room(link) &&
            peer_index->bytes < MOST_UNCONFIRMED)
            cut_fragment(peer_index);
        const struct queued *next = peer_index->unsent;
        if (next == NULL || (next->data.size > 0 && !link_has_room(link)))
            break;
        transmit(messenger, peer_index, link, next->packet, next->data);
        peer_index->unsent = next->next;
    }
    if (now_ms >= peer_index->ack_at_ms)
        transmit(messenger, peer_index, link, (struct packet){.kind = PACKET_ACK},
                 (struct span){0});
}

uint64_t messenger_advance(struct messenger *messenger, uint64_t now_ms)
{
    struct peer_queue *own = find_peer_index(messenger, messenger->links->self.sender);
    uint64_t wake_at_ms = own != NULL && hand_over(messenger, own) ? now_ms : NEVER;
    EACH (peer_index, messenger, queues) {
        struct link *link = links_find(messenger->links, peer_index->peer);
        if (link == NULL)
            continue;
        empty_queue(messenger, peer_index, link, now_ms);
        wake_at_ms = min_u64(wake_at_ms, peer_index->ack_at_ms);
        wake_at_ms = min_u64(wake_at_ms, peer_index->lost ? peer_index->repeat_at_ms : NEVER);
    }
    return wake_at_ms;
}

#include "broker/transport/messenger.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/transport/link.h"
#include "common/util/assert.h"
#include "common/util/xalloc.h"

#define FRAGMENT_SIZE (1 * MIB)
#define LEAST_UNACKED_BYTES (16 * MIB)
#define OWN_BYTES_PER_TURN (4 * MIB)

enum {
    /* An ack waits this long for a packet to ride on. */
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

static void queued_free(struct queued *queued)
{
    arena_free(queued->arena);
    span_drop(&queued->data);
    free(queued);
}

static void queued_free_all(struct queued *list)
{
    struct queued *queued;
    struct queued *following;
    DL_FOREACH_SAFE (list, queued, following)
        queued_free(queued);
}

void messenger_clear(struct messenger *messenger)
{
    EACH (queue, messenger, queues) {
        queued_free_all(queue->payloads);
        queued_free_all(queue->packets);
    }
    free(messenger->queues);
    *messenger = (struct messenger){0};
}

static struct queued *queued_new(struct packet packet, struct span data)
{
    struct queued *queued = xcalloc(1, sizeof *queued);
    *queued = (struct queued){packet, or_abort(arena_new()), span_ref(data)};
    if (!schema_own(&packet_schema, &queued->packet, queued->arena))
        out_of_memory();
    return queued;
}

static void enqueue(struct peer_queue *queue, struct queued *queued)
{
    queued->packet.number = ++queue->numbered;
    DL_APPEND(queue->packets, queued);
    queue->packets_count++;
    queue->bytes += queued->data.size;
    if (queue->unsent == NULL)
        queue->unsent = queued;
}

static struct queued *dequeue(struct peer_queue *queue)
{
    struct queued *first = queue->packets;
    if (queue->unsent == first)
        queue->unsent = first->next;
    DL_DELETE(queue->packets, first);
    queue->packets_count--;
    queue->bytes -= first->data.size;
    return first;
}

void messenger_send(struct messenger *messenger, uint32_t peer_index, struct packet packet)
{
    enqueue(&messenger->queues[peer_index], queued_new(packet, (struct span){0}));
}

void messenger_send_payload(struct messenger *messenger, uint32_t peer_index, struct packet header,
                            struct span data)
{
    struct queued *payload = queued_new(header, data);
    payload->ends_payload = true;
    DL_APPEND(messenger->queues[peer_index].payloads, payload);
}

void messenger_cancel(struct messenger *messenger, uint64_t group)
{
    struct queued *payload;
    struct queued *following;
    EACH (queue, messenger, queues) {
        DL_FOREACH_SAFE (queue->payloads, payload, following) {
            if (payload->packet.group != group)
                continue;
            DL_DELETE(queue->payloads, payload);
            queued_free(payload);
        }
    }
}

static void cut_fragment(struct peer_queue *queue)
{
    struct queued *payload = queue->payloads;
    if (payload->data.size <= FRAGMENT_SIZE) {
        DL_DELETE(queue->payloads, payload);
        enqueue(queue, payload);
        return;
    }
    enqueue(queue, queued_new(payload->packet, span_slice(payload->data, 0, FRAGMENT_SIZE)));
    payload->packet.offset += FRAGMENT_SIZE;
    payload->data = span_slice(payload->data, FRAGMENT_SIZE, payload->data.size - FRAGMENT_SIZE);
}

static void confirm(const struct messenger *messenger, struct queued *queued)
{
    if (queued->ends_payload)
        messenger->handler.confirm(messenger->handler.context, &queued->packet);
    queued_free(queued);
}

static struct peer_queue *find_queue(const struct messenger *messenger, uint64_t peer)
{
    EACH (queue, messenger, queues)
        if (queue->peer == peer)
            return queue;
    return NULL;
}

void messenger_receive(struct messenger *messenger, const struct message *message, uint64_t now_ms)
{
    const struct packet *packet = &message->packet;
    struct peer_queue *queue = find_queue(messenger, message->envelope.sender);
    if (queue == NULL)
        return;
    while (queue->packets != NULL && queue->packets->packet.number <= packet->acked)
        confirm(messenger, dequeue(queue));
    /* Packets after a gap are dropped. The link has the sender go back to the first that we
     * lack. */
    if (packet->number != queue->acked + 1)
        return;
    queue->acked++;
    bool awaited = packet->kind == PACKET_DATA || packet->kind == PACKET_SENT ||
                   message->data.size == FRAGMENT_SIZE;
    queue->ack_at_ms = min_u64(queue->ack_at_ms, awaited ? now_ms : now_ms + ACK_MS);
    messenger->handler.take(messenger->handler.context, (uint32_t)(queue - messenger->queues),
                            packet, message->data);
}

void messenger_rewind(struct messenger *messenger, uint64_t peer)
{
    struct peer_queue *queue = find_queue(messenger, peer);
    if (queue == NULL)
        return;
    queue->lost = true;
    if (queue->acked > 0)
        queue->ack_at_ms = 0;
}

/* Delivers the packets that this broker has sent to itself. Returns false if there were none. */
static bool deliver_to_self(struct messenger *messenger, struct peer_queue *queue)
{
    bool any = false;
    for (uint64_t bytes = 0;; any = true) {
        if (queue->packets == NULL && queue->payloads != NULL && bytes < OWN_BYTES_PER_TURN)
            cut_fragment(queue);
        if (queue->packets == NULL)
            return any;
        struct queued *queued = dequeue(queue);
        bytes += queued->data.size;
        messenger->handler.take(messenger->handler.context, (uint32_t)(queue - messenger->queues),
                                &queued->packet, queued->data);
        confirm(messenger, queued);
    }
}

static void transmit(const struct messenger *messenger, struct peer_queue *queue, struct link *link,
                     struct packet packet, struct span data)
{
    packet.address = messenger->address;
    packet.acked = queue->acked;
    queue->ack_at_ms = NEVER;
    links_send(messenger->links, link,
               &(struct message){MSG_PACKET, .packet = packet, .data = data});
}

static void flush_queue(const struct messenger *messenger, struct peer_queue *queue,
                        struct link *link, uint64_t now_ms)
{
    if (queue->lost && now_ms >= queue->repeat_at_ms) {
        queue->unsent = queue->packets;
        queue->lost = false;
        queue->repeat_at_ms = now_ms + REPEAT_MS;
    }
    for (;;) {
        if (queue->unsent == NULL && queue->payloads != NULL && link_has_room(link) &&
            queue->bytes < max_u64(LEAST_UNACKED_BYTES, 2 * capacity_window(&link->capacity)))
            cut_fragment(queue);
        const struct queued *next = queue->unsent;
        if (next == NULL || (next->data.size > 0 && !link_has_room(link)))
            break;
        transmit(messenger, queue, link, next->packet, next->data);
        queue->unsent = next->next;
    }
    if (now_ms >= queue->ack_at_ms)
        transmit(messenger, queue, link, (struct packet){.kind = PACKET_ACK}, (struct span){0});
}

uint64_t messenger_advance(struct messenger *messenger, uint64_t now_ms)
{
    struct peer_queue *own = find_queue(messenger, messenger->links->self.sender);
    uint64_t wake_at_ms = own != NULL && deliver_to_self(messenger, own) ? now_ms : NEVER;
    EACH (queue, messenger, queues) {
        struct link *link = links_find(messenger->links, queue->peer);
        if (link == NULL)
            continue;
        flush_queue(messenger, queue, link, now_ms);
        wake_at_ms = min_u64(wake_at_ms, queue->ack_at_ms);
        wake_at_ms = min_u64(wake_at_ms, queue->lost ? queue->repeat_at_ms : NEVER);
    }
    return wake_at_ms;
}

/* messenger.h: packets between brokers, for groups and async mode. Each arrives once, and in order.
 * Pure.
 *
 * A packet is kept until its receiver has said that it has `taken` it, and is sent again when the
 * link finds a loss. A payload is cut into packets only as the link has room, so that later packets
 * overtake it. Those to this broker itself go the same way, without the network. */
#ifndef PACE_BROKER_TRANSPORT_MESSENGER_H
#define PACE_BROKER_TRANSPORT_MESSENGER_H

#include "broker/transport/link.h"

struct queued;

struct peer_queue {
    uint64_t peer;
    struct queued *payloads;
    struct queued *packets, *unsent; /* The second is within the first. */
    uint32_t packets_count;
    uint64_t bytes; /* In those packets. */
    uint64_t numbered, acked;
    uint64_t ack_at_ms;
    bool lost;             /* Its packets are to be sent again, */
    uint64_t repeat_at_ms; /* but not before this. */
};

/* These may post and recall. */
struct handler {
    void *context;
    void (*take)(void *context, uint32_t peer_index, const struct packet *packet, struct span data);
    void (*confirm)(void *context, const struct packet *header); /* Our payload has arrived. */
};

struct messenger {
    struct links *links;
    struct packet_address address;
    struct handler handler;
    struct peer_queue *queues;
    uint32_t queues_count;
};

void messenger_init(struct messenger *messenger, struct links *links, struct packet_address address,
                    struct handler handler);

/* Boxes are numbered from 0. */
void messenger_add_peer(struct messenger *messenger, uint64_t peer);
void messenger_clear(struct messenger *messenger);

/* The packet is copied. */
void messenger_send(struct messenger *messenger, uint32_t peer_index, struct packet packet);

/* Each fragment has the header, with its own offset added. `data` is referenced. */
void messenger_send_payload(struct messenger *messenger, uint32_t peer_index, struct packet header,
                            struct span data);

/* Drops what is left of a group's payloads. */
void messenger_cancel(struct messenger *messenger, uint64_t group);

/* Takes a PACKET of this world. */
void messenger_receive(struct messenger *messenger, const struct message *message, uint64_t now_ms);

void messenger_rewind(struct messenger *messenger, uint64_t peer);

/* Sends, and hands over a bounded amount of our own packets. Returns when to call it again. */
uint64_t messenger_advance(struct messenger *messenger, uint64_t now_ms);

#endif

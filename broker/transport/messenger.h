/* messenger.h: reliable, ordered packets between brokers, for process groups and async mode.
 *
 * It is go-back-N on top of a link: a packet is kept until its receiver acknowledges it, and all
 * kept packets are sent again when the link reports a loss. A large payload is cut into packets
 * only as the link has room, so later packets can overtake it. Packets to this broker itself take
 * the same path, without the network. */
#ifndef PACE_BROKER_TRANSPORT_MESSENGER_H
#define PACE_BROKER_TRANSPORT_MESSENGER_H

#include "broker/transport/link.h"

struct queued;

struct peer_queue {
    uint64_t peer;
    struct queued *payloads;
    /* All unacknowledged packets, and the first of them to send. */
    struct queued *packets, *unsent;
    uint32_t packets_count;
    uint64_t bytes; /* In those packets. */
    uint64_t numbered, acked;
    uint64_t ack_at_ms;
    bool lost;             /* The peer has lost something, so all packets are to be sent again. */
    uint64_t repeat_at_ms; /* They are not sent again before this time. */
};

/* These callbacks may send and cancel. */
struct handler {
    void *context;
    void (*take)(void *context, uint32_t peer_index, const struct packet *packet, struct span data);
    /* A payload of ours has arrived whole. */
    void (*confirm)(void *context, const struct packet *header);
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

/* Peers are indexed from 0, in the order in which they are added. */
void messenger_add_peer(struct messenger *messenger, uint64_t peer);

void messenger_clear(struct messenger *messenger);

/* The packet is copied. */
void messenger_send(struct messenger *messenger, uint32_t peer_index, struct packet packet);

/* Each fragment carries the header, with its own offset added. Takes a reference to `data`. */
void messenger_send_payload(struct messenger *messenger, uint32_t peer_index, struct packet header,
                            struct span data);

/* Drops the unsent rest of a process group's payloads. */
void messenger_cancel(struct messenger *messenger, uint64_t group);

/* Takes a PACKET that has this messenger's address. */
void messenger_receive(struct messenger *messenger, const struct message *message, uint64_t now_ms);

/* Goes back to the first packet that `peer` has not acknowledged, after a loss. */
void messenger_rewind(struct messenger *messenger, uint64_t peer);

/* Sends what the links have room for, and delivers a bounded amount of this broker's packets to
 * itself. Returns when to call it again. */
uint64_t messenger_advance(struct messenger *messenger, uint64_t now_ms);

#endif

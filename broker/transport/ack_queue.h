/* ack_queue.h: at-least-once delivery to the coordinator. Every heartbeat repeats the numbered
 * items until a reply acknowledges them, and the coordinator ignores duplicates. A zeroed queue is
 * empty. */
#ifndef PACE_BROKER_TRANSPORT_ACK_QUEUE_H
#define PACE_BROKER_TRANSPORT_ACK_QUEUE_H

#include "common/util/util.h"

struct ack_queue {
    void **items; /* Oldest first. The last has the number `added`. */
    uint32_t items_count;
    uint64_t added;
};

/* Takes ownership of a heap item, and returns its number. Numbers start at 1. The caller bounds the
 * queue's length. */
uint64_t ack_queue_add(struct ack_queue *queue, void *item);

/* Frees the items up to and including `acked`. With NEVER, the queue then holds no memory. */
void ack_queue_ack(struct ack_queue *queue, uint64_t acked, void (*free_item)(void *item));

#endif

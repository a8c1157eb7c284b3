/* ack_queue.h: numbered items for the coordinator, which every heartbeat repeats until a reply has
 * acknowledged them. The coordinator takes each number once. A zeroed queue is empty. */
#ifndef PACE_BROKER_TRANSPORT_ACK_QUEUE_H
#define PACE_BROKER_TRANSPORT_ACK_QUEUE_H

#include "common/util/util.h"

struct ack_queue {
    void **items; /* Oldest first. The last has the number `added`. */
    uint32_t items_count;
    uint64_t added;
};

/* Takes an item from the heap, and returns its number. Numbers start at 1. The caller keeps the
 * queue within a bound. */
uint64_t ack_queue_add(struct ack_queue *queue, void *item);

/* Frees the items up to that number. With NEVER, the queue then holds no memory. */
void ack_queue_ack(struct ack_queue *queue, uint64_t acked, void (*free_item)(void *item));

#endif

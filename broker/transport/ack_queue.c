#include "broker/transport/ack_queue.h"

#include <string.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"

uint64_t ack_queue_add(struct ack_queue *queue, void *item)
{
    *APPEND(queue, items) = item;
    return ++queue->added;
}

void ack_queue_ack(struct ack_queue *queue, uint64_t acked, void (*free_item)(void *item))
{
    ASSERT(queue->items_count <= queue->added);
    uint64_t unacked = queue->added - min_u64(acked, queue->added);
    if (unacked >= queue->items_count)
        return;
    uint32_t count = queue->items_count - (uint32_t)unacked;
    for (uint32_t i = 0; i < count; i++)
        free_item(queue->items[i]);
    queue->items_count -= count;
    memmove(queue->items, queue->items + count, queue->items_count * sizeof *queue->items);
    if (queue->items_count == 0) {
        free(queue->items);
        queue->items = NULL;
    }
}

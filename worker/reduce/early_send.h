/* early_send.h: overlaps communication with the backward pass, by finding the bytes of a
 * contribution that can be sent while its last slot is still being computed.
 *
 * A segment is predicted to be final once the slot has added to it as often as any slot ever has.
 * An addition that proves this wrong cancels the early send, and the broker restarts the
 * allreduce. */
#ifndef PACE_WORKER_REDUCE_EARLY_SEND_H
#define PACE_WORKER_REDUCE_EARLY_SEND_H

#include "common/proto/message.h"
#include "worker/reduce/contribution.h"

struct early_sender {
    struct segment_progress *segments;
    uint64_t made;
    /* Numbers the current slot's early send. 0 if it has none, or that was cancelled. */
    uint64_t number;
    /* What has become final since the broker was last told. */
    struct byte_range *ranges;
    uint32_t ranges_count;
    uint64_t bytes;
};

/* False without memory. */
bool early_sender_init(struct early_sender *sender, const struct layout *layout);
void early_sender_clear(struct early_sender *sender);

void early_sender_begin_slot(struct early_sender *sender, const struct layout *layout,
                             bool enabled);
void early_sender_note_addition(struct early_sender *sender, const struct layout *layout,
                                uint32_t segment);
bool early_sender_is_final(const struct early_sender *sender, uint32_t segment);

#endif

/* early_send.h: which bytes of the open contribution can leave while its last slot is being
 * computed.
 *
 * A segment is taken to be final once the slot has added to it as often as any slot ever has. That
 * is a guess. An addition that proves it wrong spoils the draft, and the broker starts again. */
#ifndef PACE_WORKER_REDUCE_EARLY_SEND_H
#define PACE_WORKER_REDUCE_EARLY_SEND_H

#include "common/proto/message.h"
#include "worker/reduce/contribution.h"

struct early_sender {
    struct sent_early *segments;
    uint64_t made;
    uint64_t number; /* Of the current slot's draft, or 0 if it has none or has corrupt it. */
    /* What has become final since the broker was last told. */
    struct byte_range *ranges;
    uint32_t ranges_count;
    uint64_t bytes;
};

/* False without memory. */
bool early_sender_init(struct early_sender *early_sender, const struct layout *layout);
void early_sender_clear(struct early_sender *early_sender);

void early_sender_begin_slot(struct early_sender *early_sender, const struct layout *layout,
                             bool early_sends);
void early_sender_note_addition(struct early_sender *early_sender, const struct layout *layout,
                                uint32_t segment);

#endif

/* draft.h: which bytes of the open contribution can leave while its last slot is being computed.
 *
 * A segment is taken to be final once the slot has added to it as often as any slot ever has. That
 * is a guess. An addition that proves it wrong spoils the draft, and the broker starts again. */
#ifndef PACE_DRAFT_H
#define PACE_DRAFT_H

#include "common/message.h"
#include "worker/contribution.h"

struct drafter {
    struct drafted *segments;
    uint64_t made;
    uint64_t number; /* Of the current slot's draft, or 0 if it has none or has spoilt it. */
    /* What has become final since the broker was last told. */
    struct byte_range *ranges;
    uint32_t ranges_count;
    uint64_t bytes;
};

/* False without memory. */
bool drafter_init(struct drafter *drafter, const struct layout *layout);
void drafter_clear(struct drafter *drafter);

void drafter_begin_slot(struct drafter *drafter, const struct layout *layout, bool drafts);
void drafter_note_addition(struct drafter *drafter, const struct layout *layout, uint32_t segment);

#endif

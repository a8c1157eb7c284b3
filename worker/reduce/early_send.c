#include "worker/reduce/early_send.h"

#include <stdlib.h>

struct segment_progress {
    uint32_t additions, most_additions;
    bool final;
};

bool early_sender_init(struct early_sender *sender, const struct layout *layout)
{
    size_t count = layout->spec->segments_count + 1;
    *sender = (struct early_sender){.segments = calloc(count, sizeof *sender->segments),
                                    .ranges = calloc(count, sizeof *sender->ranges)};
    return sender->segments != NULL && sender->ranges != NULL;
}

void early_sender_clear(struct early_sender *sender)
{
    free(sender->segments);
    free(sender->ranges);
    *sender = (struct early_sender){0};
}

void early_sender_begin_slot(struct early_sender *sender, const struct layout *layout, bool enabled)
{
    for (uint32_t i = 0; i < layout->spec->segments_count; i++)
        sender->segments[i] = (struct segment_progress){0, sender->segments[i].most_additions};
    sender->number = enabled ? ++sender->made : 0;
    sender->bytes = sender->ranges_count = 0;
}

void early_sender_note_addition(struct early_sender *sender, const struct layout *layout,
                                uint32_t segment)
{
    struct segment_progress *progress = &sender->segments[segment];
    if (progress->final)
        sender->number = 0;
    progress->final = ++progress->additions == progress->most_additions;
    progress->most_additions = (uint32_t)max_u64(progress->most_additions, progress->additions);
    if (!progress->final || sender->number == 0)
        return;
    uint64_t size = segment_dense_size(&layout->spec->segments[segment]);
    sender->ranges[sender->ranges_count++] = (struct byte_range){layout->offsets[segment], size};
    sender->bytes += size;
}

bool early_sender_is_final(const struct early_sender *sender, uint32_t segment)
{
    return sender->segments[segment].final;
}

#include "worker/reduce/early_send.h"

#include <stdlib.h>

struct sent_early {
    uint32_t additions, most_additions;
    bool final;
};

bool early_sender_init(struct early_sender *early_sender, const struct layout *layout)
{
    size_t count = layout->spec->segments_count + 1;
    *early_sender = (struct early_sender){.segments = calloc(count, sizeof *early_sender->segments),
                                          .ranges = calloc(count, sizeof *early_sender->ranges)};
    return early_sender->segments != NULL && early_sender->ranges != NULL;
}

void early_sender_clear(struct early_sender *early_sender)
{
    free(early_sender->segments);
    free(early_sender->ranges);
    *early_sender = (struct early_sender){0};
}

void early_sender_begin_slot(struct early_sender *early_sender, const struct layout *layout,
                             bool early_sends)
{
    for (uint32_t i = 0; i < layout->spec->segments_count; i++)
        early_sender->segments[i] =
            (struct sent_early){0, early_sender->segments[i].most_additions};
    early_sender->number = early_sends ? ++early_sender->made : 0;
    early_sender->bytes = early_sender->ranges_count = 0;
}

void early_sender_note_addition(struct early_sender *early_sender, const struct layout *layout,
                                uint32_t segment)
{
    struct sent_early *sent_early = &early_sender->segments[segment];
    if (sent_early->final)
        early_sender->number = 0;
    sent_early->final = ++sent_early->additions == sent_early->most_additions;
    sent_early->most_additions =
        (uint32_t)max_u64(sent_early->most_additions, sent_early->additions);
    if (!sent_early->final || early_sender->number == 0)
        return;
    uint64_t size = segment_dense_size(&layout->spec->segments[segment]);
    early_sender->ranges[early_sender->ranges_count++] =
        (struct byte_range){layout->offsets[segment], size};
    early_sender->bytes += size;
}

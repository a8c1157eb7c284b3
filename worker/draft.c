#include "worker/draft.h"

#include <stdlib.h>

struct drafted {
    uint32_t additions, most_additions;
    bool final;
};

bool drafter_init(struct drafter *drafter, const struct layout *layout)
{
    size_t count = layout->spec->segments_count + 1;
    *drafter = (struct drafter){.segments = calloc(count, sizeof *drafter->segments),
                                .ranges = calloc(count, sizeof *drafter->ranges)};
    return drafter->segments != NULL && drafter->ranges != NULL;
}

void drafter_clear(struct drafter *drafter)
{
    free(drafter->segments);
    free(drafter->ranges);
    *drafter = (struct drafter){0};
}

void drafter_begin_slot(struct drafter *drafter, const struct layout *layout, bool drafts)
{
    for (uint32_t i = 0; i < layout->spec->segments_count; i++)
        drafter->segments[i] = (struct drafted){0, drafter->segments[i].most_additions};
    drafter->number = drafts ? ++drafter->made : 0;
    drafter->bytes = drafter->ranges_count = 0;
}

void drafter_note_addition(struct drafter *drafter, const struct layout *layout, uint32_t segment)
{
    struct drafted *drafted = &drafter->segments[segment];
    if (drafted->final)
        drafter->number = 0;
    drafted->final = ++drafted->additions == drafted->most_additions;
    drafted->most_additions = (uint32_t)max_u64(drafted->most_additions, drafted->additions);
    if (!drafted->final || drafter->number == 0)
        return;
    uint64_t size = segment_dense_size(&layout->spec->segments[segment]);
    drafter->ranges[drafter->ranges_count++] = (struct byte_range){layout->offsets[segment], size};
    drafter->bytes += size;
}

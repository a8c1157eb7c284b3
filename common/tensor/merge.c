#include "common/tensor/merge.h"

#include <stdlib.h>

bool merge_layout_init(struct merge_layout *layout, const struct spec *spec)
{
    uint32_t count = spec->segments_count;
    *layout = (struct merge_layout){{.segments = calloc(count + 1, sizeof(struct segment))},
                                    /* The last is the header's shape. */
                                    calloc(count + 2, sizeof *layout->offsets)};
    if (layout->spec.segments == NULL || layout->offsets == NULL)
        return false;
    layout->spec.segments_count = count + 1;
    for (uint32_t i = 0; i < count; i++) {
        struct segment *segment = &layout->spec.segments[i];
        *segment = spec->segments[i];
        if (!segment->bound || segment->role == ROLE_GATHERED)
            segment->role = ROLE_CONSTANT;
        if (segment->role == ROLE_SPARSE_GRADIENT)
            segment->role = ROLE_GRADIENT;
    }
    layout->offsets[count + 1] = MERGE_DONE + spec_slots(spec);
    layout->spec.segments[count] =
        (struct segment){"", ROLE_MAXIMUM, DTYPE_I64, &layout->offsets[count + 1], 1};
    layout->footer_offset = spec_offsets(&layout->spec, layout->offsets);
    layout->header_offset = layout->offsets[count];
    return spec_table(&layout->spec, &layout->table);
}

void merge_layout_clear(struct merge_layout *layout)
{
    free(layout->spec.segments);
    free(layout->offsets);
    free(layout->table.regions);
    *layout = (struct merge_layout){0};
}

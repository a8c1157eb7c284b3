/* Each cue's data is one slot's sparse rows. They are read as a worker reads a result, and added up
 * as a broker does, in the order and with the filter that the first cue chooses. */
#include <stdlib.h>

#include "common/tensor/sparse_rows.h"
#include "tests/fuzz/scene.h"
#include "tests/fuzz/specimen.h"

enum { MOST_OWNERS = 4 };

static void apply(const struct layout *layout, struct span rows)
{
    struct bulk dense = {.present = true, .zeros = layout->size};
    struct totals totals = {bulk_span(&dense), rows};
    totals.footer = span_slice(totals.data, layout->footer_offset, layout_footer_size(layout));
    if (rows_fit(layout, rows))
        specimen_apply(layout, totals);
    span_drop(&totals.data);
}

static void add_up(struct reduce_input *inputs, uint32_t count, const struct cue *choice)
{
    struct pool pool = {0};
    struct span sum = {0};
    struct error error;
    uint32_t owners = 1 + choice->detail % MOST_OWNERS;
    reduce_arrange(inputs, count, count, choice->kind % 2 == 1);
    if (rows_reduce(inputs, count, (struct row_filter){owners, choice->who % owners}, &pool, &sum,
                    &error))
        expect(rows_are_valid(sum), "the sum of valid rows is valid");
    span_drop(&sum);
    pool_clear(&pool);
}

static void play(const struct scene *scene)
{
    struct layout layout;
    struct reduce_input *inputs = xcalloc(scene->cues_count, sizeof *inputs);
    uint32_t count = 0;
    layout_init(&layout, &specimen_spec);
    EACH (cue, scene, cues) {
        struct span rows = bulk_span(&cue->data);
        apply(&layout, rows);
        if (rows_are_valid(rows)) {
            inputs[count] = (struct reduce_input){{count, count + 1}, span_ref(rows)};
            count++;
        }
        span_drop(&rows);
    }
    if (count > 0)
        add_up(inputs, count, scene->cues);
    while (count > 0)
        span_drop(&inputs[--count].span);
    free(inputs);
    layout_clear(&layout);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}

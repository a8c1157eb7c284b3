#include "tests/fuzz/specimen.h"

#include <stdlib.h>

#include "common/util/xalloc.h"

static uint64_t shape[] = {5, 3};

static struct segment segments[] = {
    {"dense", ROLE_GRADIENT, DTYPE_BF16, shape, 2},
    {"rows", ROLE_SPARSE_GRADIENT, DTYPE_F16, shape, 2},
    {"wide rows", ROLE_SPARSE_GRADIENT, DTYPE_F64, shape, 1},
    {"average", ROLE_AVERAGE, DTYPE_F32, shape, 1},
    {"maximum", ROLE_MAXIMUM, DTYPE_I32, shape, 1},
};

const struct spec specimen_spec = {.samples = 8,
                                   .total_steps = 2,
                                   .batch_size = 4,
                                   .micro_batch = 1,
                                   .segments = segments,
                                   .segments_count = COUNT_OF(segments)};

static uint32_t add(struct state *state, struct entry entry, void *data)
{
    struct error error;
    entry.key = entry.indexed ? "" : entry.key;
    entry.text = entry.kind == ENTRY_TEXT ? "words" : "";
    uint32_t id = state_add(state, &entry, data, &error);
    if (id == 0)
        abort();
    return id;
}

void specimen_state(struct state *state)
{
    static float weights[5][3];
    static uint8_t mask[5];
    static bool flag;
    static int64_t count;
    static double rate;
    struct entry tensor = {ENTRY_TENSOR, .key = "weights", .shape = shape, .shape_count = 2};
    tensor.target = add(state, tensor, weights);
    tensor.kind = ENTRY_ALIAS;
    tensor.key = "tied/weights";
    add(state, tensor, weights);
    uint32_t list = add(state, (struct entry){ENTRY_LIST, .key = "list"}, NULL);
    add(state,
        (struct entry){ENTRY_TENSOR, list, true, .dtype = DTYPE_U8, .shape = shape,
                       .shape_count = 1},
        mask);
    add(state, (struct entry){ENTRY_BOOL, list, true, .index = 1}, &flag);
    add(state, (struct entry){ENTRY_INT, .key = "count"}, &count);
    add(state, (struct entry){ENTRY_FLOAT, .key = "rate"}, &rate);
    add(state, (struct entry){ENTRY_TEXT, .key = "text"}, NULL);
}

static void *values_for(const struct segment *segment)
{
    return xcalloc(segment_elements(segment), dtype_size(segment->dtype));
}

void specimen_compute(struct accumulator *accumulator, uint32_t slot)
{
    const struct spec *spec = accumulator->layout->spec;
    accumulator_weigh(accumulator, 1, 1);
    EACH (segment, spec, segments) {
        if (segment->role == ROLE_CONSTANT)
            continue;
        void *values = values_for(segment);
        if (segment->role == ROLE_SPARSE_GRADIENT)
            accumulator_add_rows(accumulator, segment - spec->segments, 1,
                                 &(uint64_t){slot % segment->shape[0]}, values);
        else
            accumulator_add(accumulator, segment - spec->segments, values);
        free(values);
    }
}

void specimen_apply(const struct layout *layout, struct totals totals)
{
    EACH (segment, layout->spec, segments) {
        if (segment->role == ROLE_CONSTANT)
            continue;
        void *values = values_for(segment);
        uint32_t id = segment - layout->spec->segments;
        totals_read(layout, totals, id, values);
        if (segment->role == ROLE_SPARSE_GRADIENT)
            totals_read_rows(layout, totals, id, 1, &(uint64_t){0}, values);
        free(values);
    }
}

#include "worker/loop/parameters.h"

#include <stdlib.h>
#include <string.h>

/* Elements that are converted at a time. */
enum { BLOCK = 4096 };

static bool extend(void *list, uint32_t *count, uint32_t wanted, size_t size)
{
    void **items = list;
    if (wanted <= *count)
        return true;
    uint8_t *grown = reallocarray(*items, wanted, size);
    if (grown == NULL)
        return false;
    memset(grown + *count * size, 0, (wanted - *count) * size);
    *items = grown;
    *count = wanted;
    return true;
}

struct parameter *parameters_at(struct parameters *parameters, uint32_t segment)
{
    return extend(&parameters->items, &parameters->items_count, segment + 1,
                  sizeof *parameters->items)
               ? &parameters->items[segment]
               : NULL;
}

struct optimizer *parameters_group(struct parameters *parameters, uint32_t group)
{
    struct update *update = &parameters->update;
    return extend(&update->groups, &update->groups_count, group + 1, sizeof *update->groups)
               ? &update->groups[group]
               : NULL;
}

bool parameters_start(struct parameters *parameters, const struct spec *spec, struct device *device)
{
    if (parameters->items_count == 0 && !spec->async)
        return true;
    parameters->device = device;
    parameters->update.actions = calloc(spec->segments_count + 1, sizeof(uint64_t));
    parameters->update.actions_count = spec->segments_count;
    parameters->is_written = calloc(spec->segments_count + 1, sizeof(bool));
    return parameters->update.actions != NULL && parameters->is_written != NULL &&
           parameters_at(parameters, spec->segments_count) != NULL &&
           striping_init(&parameters->striping, spec) && layout_init(&parameters->layout, spec) &&
           accumulator_init(&parameters->written, &parameters->layout);
}

void parameters_clear(struct parameters *parameters)
{
    accumulator_clear(&parameters->written);
    layout_clear(&parameters->layout);
    striping_clear(&parameters->striping);
    free(parameters->items);
    free(parameters->update.groups);
    free(parameters->update.actions);
    free(parameters->is_written);
    *parameters = (struct parameters){0};
}

static bool open_written(struct parameters *parameters, struct pool *pool, struct error *error)
{
    if (parameters->written.open != NULL)
        return true;
    if (!accumulator_begin_pass(&parameters->written, (struct range){0, 1}, pool, error))
        return false;
    accumulator_weigh(&parameters->written, 0, 1);
    return true;
}

bool parameters_begin_writing(struct parameters *parameters, uint32_t segment, struct pool *pool,
                              struct error *error)
{
    parameters->is_written[segment] = true;
    return open_written(parameters, pool, error);
}

void parameters_forget_written(struct parameters *parameters)
{
    if (parameters->is_written == NULL)
        return;
    accumulator_discard(&parameters->written);
    memset(parameters->is_written, 0, parameters->update.actions_count * sizeof(bool));
}

/* False without memory. */
static bool write_result(struct parameters *parameters, const struct layout *layout,
                         struct totals totals, uint32_t segment)
{
    const struct segment *about = &layout->spec->segments[segment];
    bool sparse = about->role == ROLE_SPARSE_GRADIENT;
    size_t count = sparse ? totals_read_rows(layout, totals, segment, 0, NULL, NULL) : 1;
    size_t size =
        segment_elements(about) / (sparse ? about->shape[0] : 1) * dtype_size(about->dtype);
    uint64_t *rows = malloc(count * (sizeof *rows + size) + 1);
    if (rows == NULL)
        return false;
    void *values = rows + count;
    bool ok = true;
    if (sparse) {
        totals_read_rows(layout, totals, segment, count, rows, values);
        ok = accumulator_add_rows(&parameters->written, segment, count, rows, values);
    } else {
        totals_read(layout, totals, segment, values);
        accumulator_add(&parameters->written, segment, values);
    }
    free(rows);
    return ok;
}

struct contribution *parameters_close(struct parameters *parameters, const struct layout *layout,
                                      struct totals totals, struct pool *pool, struct error *error)
{
    const struct spec *spec = layout->spec;
    if (!open_written(parameters, pool, error))
        return NULL;
    for (uint32_t i = 0; i < spec->segments_count; i++) {
        const struct segment *about = &spec->segments[i];
        bool gradient = segment_is_gradient(about);
        bool is_updated = about->bound && !(gradient && parameters->items[i].group == UINT32_MAX);
        if (is_updated && !parameters->is_written[i] &&
            totals_footer(totals, FOOTER_SEGMENTS + i) > 0 &&
            !write_result(parameters, layout, totals, i)) {
            error_set(error, "out of memory while updating %s", about->name);
            return NULL;
        }
        uint64_t action =
            gradient ? (uint64_t)ACTION_GROUP + parameters->items[i].group : ACTION_BUFFER;
        parameters->update.actions[i] =
            is_updated && parameters->written.footer[FOOTER_SEGMENTS + i] > 0 ? action
                                                                              : ACTION_NONE;
    }
    return accumulator_close(&parameters->written, pool, error);
}

/* Elements of one segment: `count` from `first`. */
struct stretch {
    uint32_t segment;
    uint64_t first, count;
};

static void apply_to(const struct parameters *parameters, const struct rule *rule,
                     struct stretch stretch, const uint8_t *gradient)
{
    const struct parameter *parameter = &parameters->items[stretch.segment];
    enum dtype dtype = parameters->layout.spec->segments[stretch.segment].dtype;
    bool converts = dtype != dtype_wide(dtype);
    double wide[BLOCK];
    for (uint64_t done = 0; done < stretch.count; done += BLOCK) {
        uint64_t at = stretch.first + done;
        size_t count = min_u64(BLOCK, stretch.count - done);
        uint8_t *values = parameter->values + at * dtype_size(dtype);
        struct update_arrays arrays = {converts ? (void *)wide : values,
                                       .gradient = gradient + done * rule->width};
        for (size_t m = 0; m < MAX_MOMENTS && parameter->moments[m] != NULL; m++)
            arrays.moments[m] = parameter->moments[m] + at * rule->width;
        if (converts)
            kernels_best()->widen[dtype](wide, values, 1, count);
        rule_run(rule, arrays, count);
        if (converts)
            kernels_best()->narrow[dtype](values, wide, 1, count);
    }
}

void parameters_apply(const struct parameters *parameters, const struct contribution *gradients,
                      uint64_t step)
{
    const struct spec *spec = parameters->layout.spec;
    struct row_reader reader = rows_read(gradients->rows);
    bool has_row = rows_next(&reader);
    for (uint32_t i = 0; i < spec->segments_count; i++) {
        int64_t *updates = parameters->items[i].updates;
        bool acts = parameters->update.actions[i] != ACTION_NONE;
        struct rule rule = {0};
        if (acts)
            rule = update_rule(&parameters->update, spec, i,
                               updates == NULL ? (int64_t)step + 1 : ++*updates);
        if (acts && spec->segments[i].role != ROLE_SPARSE_GRADIENT)
            apply_to(parameters, &rule,
                     (struct stretch){i, 0, segment_elements(&spec->segments[i])},
                     span_bytes(gradients->data) + parameters->layout.offsets[i]);
        for (; has_row && reader.row.segment == i; has_row = rows_next(&reader)) {
            uint64_t count = reader.row.size / dtype_size(reader.row.dtype);
            if (acts)
                apply_to(parameters, &rule, (struct stretch){i, reader.row.index * count, count},
                         reader.values);
        }
    }
}

/* One of a parameter's arrays. Those of constants and moments are not converted. */
struct array {
    uint8_t *bytes;
    enum dtype dtype, wide;
    struct device *device; /* NULL if the array is on the host. */
};

static struct array array_of(const struct parameters *parameters, uint32_t segment, uint32_t field)
{
    const struct segment *about = &parameters->layout.spec->segments[segment];
    const struct parameter *parameter = &parameters->items[segment];
    enum dtype wide = about->role == ROLE_CONSTANT ? DTYPE_U8 : dtype_wide(about->dtype);
    uint8_t *bytes = field == 0 ? parameter->values : parameter->moments[field - 1];
    return (struct array){bytes, field == 0 && about->role != ROLE_CONSTANT ? about->dtype : wide,
                          wide, is_on_gpu(parameters->device, bytes) ? parameters->device : NULL};
}

static void store(struct array array, uint64_t first, uint64_t count, const uint8_t *wide)
{
    size_t width = dtype_size(array.dtype);
    double block[BLOCK];
    if (array.dtype == array.wide && count > 0)
        copy_anywhere(array.device, array.bytes + first * width, wide, count * width, false);
    for (uint64_t done = 0; array.dtype != array.wide && done < count; done += BLOCK) {
        size_t length = min_u64(BLOCK, count - done);
        kernels_best()->narrow[array.dtype](block, wide + done * dtype_size(array.wide), 1, length);
        copy_anywhere(array.device, array.bytes + (first + done) * width, block, length * width,
                      false);
    }
}

static void fetch(struct array array, uint64_t first, uint64_t count, uint8_t *wide)
{
    size_t width = dtype_size(array.dtype);
    double block[BLOCK];
    if (array.dtype == array.wide && count > 0)
        copy_anywhere(array.device, wide, array.bytes + first * width, count * width, false);
    for (uint64_t done = 0; array.dtype != array.wide && done < count; done += BLOCK) {
        size_t length = min_u64(BLOCK, count - done);
        copy_anywhere(array.device, block, array.bytes + (first + done) * width, length * width,
                      false);
        kernels_best()->widen[array.dtype](wide + done * dtype_size(array.wide), block, 1, length);
    }
}

void parameters_read(const struct parameters *parameters, uint32_t segment, uint8_t *wide)
{
    fetch(array_of(parameters, segment, 0), 0,
          segment_elements(&parameters->layout.spec->segments[segment]), wide);
}

void parameters_write(const struct parameters *parameters, uint32_t segment, const uint8_t *wide)
{
    store(array_of(parameters, segment, 0), 0,
          segment_elements(&parameters->layout.spec->segments[segment]), wide);
}

static void copy_runs(const struct parameters *parameters, uint32_t segment, enum pull_scope scope,
                      uint8_t *stripes, bool packs)
{
    const struct striping *striping = &parameters->striping;
    uint32_t fields = 1 + (scope == SCOPE_STATE ? striping->spec->segments[segment].moments : 0);
    uint64_t stride = scope_size(striping, scope);
    for (uint32_t field = 0; field < fields; field++) {
        struct array array = array_of(parameters, segment, field);
        for (uint64_t number = 0; number < striping_runs(striping, segment); number++) {
            struct stripe_run run = striping_run(striping, segment, number);
            uint8_t *at =
                stripes + run.stripe * stride + (field == 0 ? run.values : run.moments[field - 1]);
            if (packs)
                fetch(array, run.first, run.count, at);
            else
                store(array, run.first, run.count, at);
        }
    }
}

void parameters_pack(const struct parameters *parameters, uint64_t step, uint8_t *stripes)
{
    const struct striping *striping = &parameters->striping;
    uint64_t stride = scope_size(striping, SCOPE_STATE);
    memset(stripes, 0, STRIPES * stride);
    for (uint32_t i = 0; i < striping->spec->segments_count; i++) {
        const int64_t *given = parameters->items[i].updates;
        int64_t updates = given == NULL ? (int64_t)step : *given;
        if (!striping->spec->segments[i].bound)
            continue;
        copy_runs(parameters, i, SCOPE_STATE, stripes, true);
        for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
            memcpy(stripes + stripe * stride + striping->counts + i * sizeof updates, &updates,
                   sizeof updates);
    }
}

void parameters_unpack(const struct parameters *parameters, enum pull_scope scope,
                       const uint8_t *stripes)
{
    const struct striping *striping = &parameters->striping;
    for (uint32_t i = 0; i < striping->spec->segments_count; i++) {
        int64_t *updates = parameters->items[i].updates;
        if (!striping->spec->segments[i].bound)
            continue;
        copy_runs(parameters, i, scope, (uint8_t *)stripes, false);
        if (scope == SCOPE_STATE && updates != NULL)
            memcpy(updates, stripes + striping->counts + i * sizeof *updates, sizeof *updates);
    }
}

static void take_dense(const struct parameters *parameters, struct extent extent,
                       const uint8_t *bytes)
{
    const struct spec *spec = parameters->layout.spec;
    for (uint32_t i = 0; i < spec->segments_count; i++) {
        const struct segment *about = &spec->segments[i];
        uint64_t width = dtype_size(dtype_wide(about->dtype));
        uint64_t start = parameters->layout.offsets[i];
        uint64_t begin = max_u64(start, extent.offset);
        uint64_t end =
            min_u64(start + segment_elements(about) * width, extent.offset + extent.size);
        if (about->bound && segment_dense_size(about) > 0 && begin < end)
            store(array_of(parameters, i, 0), (begin - start) / width, (end - begin) / width,
                  bytes + (begin - extent.offset));
    }
}

static void prefetch_row(const struct parameters *parameters, const struct row *row)
{
    if (parameters->device != NULL || !striping_has_row(&parameters->striping, row))
        return;
    const struct segment *about = &parameters->layout.spec->segments[row->segment];
    uint64_t size = dtype_wide(about->dtype) == about->dtype ? row->size : row->size / 2;
    if (about->bound)
        row_prefetch((const uint8_t *)parameters->items[row->segment].values + row->index * size,
                     size);
}

bool parameters_take_changes(const struct parameters *parameters, struct range stripes,
                             struct span changes)
{
    const struct striping *striping = &parameters->striping;
    struct extent extent = striping_extent(striping, stripes);
    if (stripes.end > STRIPES || changes.size < extent.size)
        return false;
    take_dense(parameters, extent, span_bytes(changes));
    struct span rows = span_slice(changes, extent.size, changes.size - extent.size);
    struct row_reader reader = rows_read(rows);
    for (struct row_reader ahead = rows_read_ahead(rows); rows_next(&reader);) {
        if (rows_next(&ahead))
            prefetch_row(parameters, &ahead.row);
        if (!striping_has_row(striping, &reader.row) ||
            !striping->spec->segments[reader.row.segment].bound)
            return false;
        struct array array = array_of(parameters, reader.row.segment, 0);
        uint64_t count = reader.row.size / dtype_size(array.wide);
        store(array, reader.row.index * count, count, reader.values);
    }
    return reader.left == 0;
}

#include "worker/reduce/contribution.h"

#include <stdlib.h>
#include <string.h>

bool layout_init(struct layout *layout, const struct spec *spec)
{
    *layout = (struct layout){.spec = spec};
    layout->offsets = calloc(spec->segments_count + 1, sizeof *layout->offsets);
    if (layout->offsets == NULL || !spec_table(spec, &layout->table))
        return false;
    layout->footer_offset = spec_offsets(spec, layout->offsets);
    layout->size = table_size(&layout->table);
    return true;
}

void layout_clear(struct layout *layout)
{
    free(layout->offsets);
    free(layout->table.regions);
    *layout = (struct layout){0};
}

struct row row_of(const struct spec *spec, uint32_t segment, uint64_t index)
{
    enum dtype wide = dtype_wide(spec->segments[segment].dtype);
    return (struct row){index, segment, wide,
                        row_elements(&spec->segments[segment]) * dtype_size(wide)};
}

void contribution_free(struct contribution *contribution)
{
    if (contribution == NULL)
        return;
    span_drop(&contribution->data);
    span_drop(&contribution->rows);
    free(contribution);
}

bool contribution_absorb(const struct layout *layout, struct contribution *left,
                         const struct contribution *right, struct pool *pool, struct error *error)
{
    if (layout->table.has_rows) {
        const struct reduce_input lists[] = {{.span = left->rows},
                                             {.span = right->rows, .combines = 1}};
        struct span sum;
        if (!rows_reduce(lists, COUNT_OF(lists), ALL_ROWS, pool, &sum, error))
            return false;
        span_drop(&left->rows);
        left->rows = sum;
    }
    const struct reduce_input inputs[] = {{.span = left->data},
                                          {.span = right->data, .combines = 1}};
    struct reduce_task task = {.table = &layout->table,
                               .out = left->data,
                               .inputs = inputs,
                               .inputs_count = COUNT_OF(inputs)};
    if (layout->gpu != NULL)
        gpu_combine(layout->gpu, &layout->table, 0, left->data, right->data);
    else
        reduce_bytes(&task, 0, layout->size);
    left->slots.end = right->slots.end;
    return true;
}

bool accumulator_init(struct accumulator *accumulator, const struct layout *layout)
{
    *accumulator = (struct accumulator){.layout = layout};
    accumulator->added = calloc(layout->spec->segments_count + 1, sizeof *accumulator->added);
    accumulator->footer = malloc(layout_footer_size(layout));
    accumulator->written = calloc(layout->spec->segments_count + 1, sizeof *accumulator->written);
    return accumulator->added != NULL && accumulator->footer != NULL &&
           accumulator->written != NULL;
}

void accumulator_discard(struct accumulator *accumulator)
{
    contribution_free(accumulator->open);
    accumulator->open = NULL;
    accumulator->rows.size = 0;
    accumulator->rows_count = 0;
    accumulator->not_finite = NULL;
}

void accumulator_clear(struct accumulator *accumulator)
{
    accumulator_discard(accumulator);
    free(accumulator->rows.data);
    free(accumulator->added);
    free(accumulator->written);
    free(accumulator->footer);
    *accumulator = (struct accumulator){0};
}

static uint8_t *open_bytes(const struct accumulator *accumulator, uint64_t offset)
{
    return span_bytes(accumulator->open->data) + offset;
}

bool accumulator_begin_pass(struct accumulator *accumulator, struct range pass, struct pool *pool,
                            struct error *error)
{
    const struct layout *layout = accumulator->layout;
    if (accumulator->open == NULL) {
        struct contribution *open = calloc(1, sizeof *open);
        if (open == NULL)
            return FAIL(error, "out of memory while starting a pass");
        if (!(layout->gpu != NULL ? gpu_take(layout->gpu, &open->data)
                                  : pool_take(pool, layout->size, &open->data, error))) {
            free(open);
            return false;
        }
        open->slots.begin = pass.begin;
        accumulator->open = open;
        /* The segments are not cleared: the first addition to each overwrites it. */
        memset(accumulator->written, 0, layout->spec->segments_count * sizeof(bool));
        memset(accumulator->footer, 0, layout_footer_size(layout));
        if (layout->gpu != NULL)
            gpu_zero(layout->gpu, open_bytes(accumulator, layout->footer_offset),
                     layout_footer_size(layout));
    }
    accumulator->open->slots.end = pass.end;
    accumulator_add_pass(accumulator, pass, pass.begin);
    return true;
}

void accumulator_add_pass(struct accumulator *accumulator, struct range pass, uint32_t row)
{
    accumulator->pass = pass;
    accumulator->row = row;
    accumulator->weighed = false;
    accumulator->weight = 0;
    accumulator->not_finite = NULL;
    memset(accumulator->added, 0,
           accumulator->layout->spec->segments_count * sizeof *accumulator->added);
}

void accumulator_weigh(struct accumulator *accumulator, double loss, double weight)
{
    double *footer = accumulator->footer;
    if (!accumulator->weighed)
        footer[FOOTER_WEIGHT] += weight;
    if (weight > 0)
        footer[FOOTER_LOSS] += loss * weight;
    accumulator->weighed = true;
    accumulator->weight = weight;
}

static double weight_for(const struct accumulator *accumulator, uint32_t segment)
{
    bool is_weighted = segment_is_weighted(&accumulator->layout->spec->segments[segment]);
    return is_weighted ? accumulator->weight : 1;
}

/* Returns whether the contribution had touched the segment before. */
static bool touch(struct accumulator *accumulator, uint32_t segment)
{
    double *weight = &accumulator->footer[FOOTER_SEGMENTS + segment];
    bool before = accumulator->written[segment];
    /* A gradient is divided by the slots' weight. An average counts each value that it is given. */
    if (!accumulator->added[segment] ||
        accumulator->layout->spec->segments[segment].role == ROLE_AVERAGE)
        *weight += weight_for(accumulator, segment);
    accumulator->added[segment] = accumulator->written[segment] = true;
    return before;
}

static struct kernel_call call_to_add(const struct accumulator *accumulator, uint32_t segment,
                                      const void *data)
{
    const struct segment *about = &accumulator->layout->spec->segments[segment];
    return (struct kernel_call){open_bytes(accumulator, accumulator->layout->offsets[segment]),
                                data,
                                segment_elements(about),
                                about->dtype,
                                weight_for(accumulator, segment),
                                not_finite_word(accumulator->pass, segment)};
}

void accumulator_add(struct accumulator *accumulator, uint32_t segment, const void *data)
{
    const struct kernels *kernels = kernels_best();
    struct gpu *gpu = accumulator->layout->gpu;
    struct kernel_call call = call_to_add(accumulator, segment, data);
    if (call.factor == 0)
        return;
    bool adds = touch(accumulator, segment);
    intake_fn *add = (adds ? kernels->accumulate : kernels->widen)[call.dtype];
    if (!adds && layout_streams_to(accumulator->layout, call.out) &&
        kernels->stream_widen[call.dtype] != NULL)
        add = kernels->stream_widen[call.dtype];
    if (gpu != NULL)
        gpu_take_in(gpu, adds ? KERNEL_ACCUMULATE : KERNEL_WIDEN, call);
    else if (!add(call.out, data, call.factor, call.count) && accumulator->not_finite == NULL)
        accumulator->not_finite = &accumulator->layout->spec->segments[segment];
}

void accumulator_queue(struct accumulator *accumulator, uint32_t segment, const void *data)
{
    struct kernel_call call = call_to_add(accumulator, segment, data);
    if (call.factor != 0)
        gpu_queue(accumulator->layout->gpu,
                  touch(accumulator, segment) ? KERNEL_ACCUMULATE : KERNEL_WIDEN, call);
}

static struct kernel_call call_to_count(const struct accumulator *accumulator, size_t entry,
                                        const double *value, double factor)
{
    uint64_t offset = accumulator->layout->footer_offset + entry * sizeof(double);
    return (struct kernel_call){
        open_bytes(accumulator, offset), value, 1, DTYPE_F64, factor, NEVER};
}

void accumulator_add_loss(struct accumulator *accumulator, const double *loss)
{
    if (accumulator->weight > 0)
        gpu_take_in(accumulator->layout->gpu, KERNEL_ACCUMULATE,
                    call_to_count(accumulator, FOOTER_LOSS, loss, accumulator->weight));
}

void accumulator_prepare(struct accumulator *accumulator, uint32_t segment)
{
    const struct segment *about = &accumulator->layout->spec->segments[segment];
    /* Nobody reads the padding of a segment that is written, which is not worth a kernel. */
    if (!accumulator->written[segment])
        gpu_queue(
            accumulator->layout->gpu, KERNEL_FILL,
            (struct kernel_call){open_bytes(accumulator, accumulator->layout->offsets[segment]),
                                 .count = segment_dense_size(about) / sizeof(uint64_t),
                                 .word = about->role == ROLE_MAXIMUM ? INT64_MIN : 0});
    accumulator->written[segment] = true;
}

void accumulator_queue_if(struct accumulator *accumulator, uint32_t segment, const void *data,
                          uint64_t *mark, uint64_t stamp, const double *one)
{
    double weight = weight_for(accumulator, segment);
    struct kernel_call calls[] = {
        call_to_add(accumulator, segment, data),
        call_to_count(accumulator, FOOTER_SEGMENTS + segment, one, weight)};
    for (size_t i = 0; i < COUNT_OF(calls) && weight != 0; i++) {
        calls[i].mark = mark;
        calls[i].stamp = stamp;
        gpu_queue(accumulator->layout->gpu, KERNEL_ACCUMULATE, calls[i]);
    }
}

bool accumulator_add_rows(struct accumulator *accumulator, uint32_t segment, size_t count,
                          const uint64_t *rows, const void *data)
{
    const struct spec *spec = accumulator->layout->spec;
    enum dtype dtype = spec->segments[segment].dtype;
    uint64_t elements = row_elements(&spec->segments[segment]);
    if (accumulator->weight == 0)
        return true;
    touch(accumulator, segment);
    for (size_t i = 0; i < count; i++) {
        struct row row = row_of(spec, segment, rows[i]);
        if (!bytes_append(&accumulator->rows, &row, sizeof row) ||
            !bytes_reserve(&accumulator->rows, row.size))
            return false;
        if (!kernels_best()->widen[dtype](accumulator->rows.data + accumulator->rows.size,
                                          (const uint8_t *)data + i * elements * dtype_size(dtype),
                                          accumulator->weight, elements) &&
            accumulator->not_finite == NULL)
            accumulator->not_finite = &spec->segments[segment];
        accumulator->rows.size += row.size;
        accumulator->rows_count++;
    }
    return true;
}

bool accumulator_add_bytes(struct accumulator *accumulator, uint32_t segment, const void *data,
                           size_t size)
{
    struct row row = {accumulator->row, segment, DTYPE_U8, size};
    accumulator->added[segment] = true;
    accumulator->rows_count++;
    return bytes_append(&accumulator->rows, &row, sizeof row) &&
           bytes_append(&accumulator->rows, data, size);
}

/* Repeats of a row keep their order, so that they add up to the same bits everywhere. */
static int by_row_then_age(const void *a, const void *b)
{
    const struct row_reader *left = a;
    const struct row_reader *right = b;
    int order = rows_compare(&left->row, &right->row);
    return order != 0 ? order : (left->values > right->values) - (left->values < right->values);
}

static bool close_rows(struct accumulator *accumulator, struct pool *pool, struct error *error)
{
    struct span *out = &accumulator->open->rows;
    if (!pool_take(pool, accumulator->rows.size, out, error))
        return false;
    struct row_reader *records = calloc(accumulator->rows_count + 1, sizeof *records);
    if (records == NULL)
        return FAIL(error, "out of memory while sorting sparse rows");
    struct row_reader reader = {.at = accumulator->rows.data, .left = accumulator->rows.size};
    size_t count = 0;
    while (rows_next(&reader))
        records[count++] = reader;
    qsort(records, count, sizeof *records, by_row_then_age);
    uint8_t *at = span_bytes(*out);
    for (size_t i = 0; i < count; i++) {
        const struct row *row = &records[i].row;
        if (i > 0 && rows_compare(&records[i - 1].row, row) == 0) {
            kernels_best()->combine[REDUCE_SUM][row->dtype](at - row->size, at - row->size,
                                                            records[i].values,
                                                            row->size / dtype_size(row->dtype));
        } else {
            memcpy(at, records[i].values - sizeof *row, sizeof *row + row->size);
            at += sizeof *row + row->size;
        }
    }
    out->size = (size_t)(at - span_bytes(*out));
    free(records);
    return true;
}

/* Gives untouched segments and padding a value that changes no other contribution's. */
static void fill_unwritten(const struct accumulator *accumulator, uint32_t segment)
{
    const struct segment *about = &accumulator->layout->spec->segments[segment];
    uint8_t *bytes = open_bytes(accumulator, accumulator->layout->offsets[segment]);
    uint64_t size = segment_dense_size(about);
    uint64_t written = 0;
    if (size > 0 && accumulator->written[segment])
        written = segment_elements(about) * dtype_size(dtype_wide(about->dtype));
    if (about->role != ROLE_MAXIMUM)
        memset(bytes + written, 0, size - written);
    else
        for (uint64_t at = written; at < size; at += sizeof(int64_t))
            memcpy(bytes + at, &(int64_t){INT64_MIN}, sizeof(int64_t));
}

static void close_dense(struct accumulator *accumulator)
{
    const struct layout *layout = accumulator->layout;
    struct kernel_call footer = call_to_count(accumulator, 0, accumulator->footer, 1);
    footer.count = layout_footer_size(layout) / sizeof(double);
    if (layout->gpu == NULL) {
        for (uint32_t i = 0; i < layout->spec->segments_count; i++)
            fill_unwritten(accumulator, i);
        memcpy(open_bytes(accumulator, layout->footer_offset), accumulator->footer,
               layout_footer_size(layout));
        return;
    }
    for (uint32_t i = 0; i < layout->spec->segments_count; i++)
        accumulator_prepare(accumulator, i);
    gpu_flush(layout->gpu);
    gpu_take_in(layout->gpu, KERNEL_ACCUMULATE, footer);
}

struct contribution *accumulator_close(struct accumulator *accumulator, struct pool *pool,
                                       struct error *error)
{
    struct contribution *closed = NULL;
    const struct layout *layout = accumulator->layout;
    close_dense(accumulator);
    if (!layout->table.has_rows || close_rows(accumulator, pool, error)) {
        closed = accumulator->open;
        accumulator->open = NULL;
    }
    accumulator_discard(accumulator);
    return closed;
}

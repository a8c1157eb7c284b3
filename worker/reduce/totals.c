#include "worker/reduce/totals.h"

#include <string.h>

bool totals_download(const struct layout *layout, struct totals *totals, struct pool *pool,
                     struct error *error)
{
    uint64_t begin = layout->footer_offset;
    for (uint32_t i = 0; i < layout->spec->segments_count; i++)
        if (dtype_wide(layout->spec->segments[i].dtype) != DTYPE_F32 &&
            layout->footer_offset - layout->offsets[i] <= MIB)
            begin = min_u64(begin, layout->offsets[i]);
    if (!pool_take(pool, layout->size - begin, &totals->on_host, error))
        return false;
    struct device *device = layout->gpu->device;
    device->copy(device, span_bytes(totals->on_host), span_bytes(totals->data) + begin,
                 totals->on_host.size);
    totals->footer = span_ref(
        span_slice(totals->on_host, layout->footer_offset - begin, layout_footer_size(layout)));
    return true;
}

void totals_use_host_copy(const struct layout *layout, struct totals *totals, struct span result)
{
    totals->footer =
        span_ref(span_slice(result, layout->footer_offset, layout_footer_size(layout)));
    if (layout->gpu != NULL)
        totals->on_host = span_ref(result);
}

void totals_drop(struct totals *totals)
{
    span_drop(&totals->data);
    span_drop(&totals->rows);
    span_drop(&totals->footer);
    span_drop(&totals->on_host);
}

bool rows_fit(const struct layout *layout, struct span rows)
{
    const struct spec *spec = layout->spec;
    struct row_reader reader = rows_read(rows);
    while (rows_next(&reader)) {
        uint32_t segment = reader.row.segment;
        if (segment >= spec->segments_count || !segment_has_rows(&spec->segments[segment]))
            return false;
        if (spec->segments[segment].role == ROLE_GATHERED)
            continue;
        struct row expected = row_of(spec, segment, reader.row.index);
        if (expected.index >= spec->segments[segment].shape[0] ||
            expected.size != reader.row.size || expected.dtype != reader.row.dtype)
            return false;
    }
    return reader.left == 0;
}

double totals_footer(struct totals totals, size_t entry)
{
    double value = 0;
    if (totals.footer.buffer != NULL)
        memcpy(&value, span_bytes(totals.footer) + entry * sizeof value, sizeof value);
    return value;
}

/* Writes each row at its own index if `rows` is NULL, and else one after the other. */
static size_t read_rows(const struct layout *layout, struct totals totals, uint32_t segment,
                        size_t capacity, uint64_t *rows, uint8_t *data)
{
    const struct segment *about = &layout->spec->segments[segment];
    uint64_t elements = row_elements(about);
    double weight = totals_footer(totals, FOOTER_WEIGHT);
    size_t count = 0;
    for (struct row_reader reader = rows_read(totals.rows); rows_next(&reader);) {
        if (reader.row.segment != segment || count++ >= capacity)
            continue;
        if (rows != NULL)
            rows[count - 1] = reader.row.index;
        uint64_t place = rows != NULL ? count - 1 : reader.row.index;
        kernels_best()->narrow[about->dtype](data + place * elements * dtype_size(about->dtype),
                                             reader.values, weight, elements);
    }
    return count;
}

size_t totals_read_rows(const struct layout *layout, struct totals totals, uint32_t segment,
                        size_t capacity, uint64_t *rows, void *data)
{
    return read_rows(layout, totals, segment, capacity, rows, data);
}

static void clear(const struct layout *layout, void *data, const struct segment *about)
{
    uint64_t count = segment_elements(about);
    if (layout->gpu != NULL && is_on_gpu(layout->gpu->device, data))
        gpu_zero(layout->gpu, data, count * dtype_size(about->dtype));
    else if (count > 0)
        memset(data, 0, count * dtype_size(about->dtype));
}

static struct kernel_call call_to_read(const struct layout *layout, struct totals totals,
                                       uint32_t segment, void *data)
{
    const struct segment *about = &layout->spec->segments[segment];
    size_t divisor = segment_is_gradient(about) ? FOOTER_WEIGHT : FOOTER_SEGMENTS + segment;
    return (struct kernel_call){data, span_bytes(totals.data) + layout->offsets[segment],
                                segment_elements(about), about->dtype,
                                segment_is_weighted(about) ? totals_footer(totals, divisor) : 1};
}

bool totals_read(const struct layout *layout, struct totals totals, uint32_t segment, void *data)
{
    const struct segment *about = &layout->spec->segments[segment];
    bool touched = totals_have(totals, segment);
    bool sparse = about->role == ROLE_SPARSE_GRADIENT;
    if (sparse || (about->role == ROLE_GRADIENT && !touched))
        clear(layout, data, about);
    if (sparse)
        read_rows(layout, totals, segment, SIZE_MAX, NULL, data);
    if (sparse || !touched)
        return touched;
    struct kernel_call call = call_to_read(layout, totals, segment, data);
    uint64_t from_end = layout->size - layout->offsets[segment];
    if (layout->gpu != NULL) {
        if (from_end > totals.on_host.size || is_on_gpu(layout->gpu->device, data)) {
            gpu_give_out(layout->gpu, call);
            return true;
        }
        call.in = span_bytes(totals.on_host) + totals.on_host.size - from_end;
    }
    scale_fn *narrow = kernels_best()->stream_narrow[about->dtype];
    if (narrow == NULL || !layout_streams_to(layout, data))
        narrow = kernels_best()->narrow[about->dtype];
    narrow(data, call.in, call.factor, call.count);
    return true;
}

void totals_read_table(const struct layout *layout, struct totals totals, struct tensors tensors)
{
    for (uint32_t i = 0; i < tensors.count; i++) {
        uint32_t segment = tensors.segments[i];
        if (tensors.data[i] == NULL || !totals_have(totals, segment))
            continue;
        if (tensors.on_gpu)
            gpu_queue(layout->gpu, KERNEL_NARROW,
                      call_to_read(layout, totals, segment, tensors.data[i]));
        else
            totals_read(layout, totals, segment, tensors.data[i]);
    }
    gpu_flush(layout->gpu);
}

#include "common/tensor/stripes.h"

#include <stdlib.h>

static bool is_dense(const struct segment *segment)
{
    return segment->role != ROLE_SPARSE_GRADIENT && segment->role != ROLE_CONSTANT;
}

static uint64_t take(uint64_t *size, uint64_t bytes)
{
    uint64_t offset = *size;
    *size += round_up(bytes, REGION_ALIGNMENT);
    return offset;
}

static void measure_rows(struct striping *striping, const struct segment *segment,
                         struct spot *spot)
{
    uint64_t elements = segment_elements(segment);
    spot->first_row_version = striping->row_versions_count;
    if (segment->role == ROLE_CONSTANT) {
        spot->rows = 1;
        spot->row_size = divide_up(elements * dtype_size(segment->dtype), STRIPES);
    }
    if (segment->role == ROLE_SPARSE_GRADIENT) {
        spot->rows = divide_up(segment->shape[0], STRIPES);
        spot->row_size = elements / segment->shape[0] * dtype_size(dtype_wide(segment->dtype));
        striping->row_versions_count += spot->rows;
        striping->all_rows_size += segment->shape[0] * (sizeof(struct row) + spot->row_size);
    }
}

bool striping_init(struct striping *striping, const struct spec *spec)
{
    *striping = (struct striping){spec, calloc(spec->segments_count + 1, sizeof *striping->spots),
                                  .row_versions_count = 1};
    uint64_t *offsets = calloc(spec->segments_count + 1, sizeof *offsets);
    if (offsets == NULL || striping->spots == NULL) {
        free(offsets);
        return false;
    }
    striping->flat_size = spec_offsets(spec, offsets);
    striping->slice = round_up(divide_up(striping->flat_size, STRIPES), REGION_ALIGNMENT);
    uint64_t size = striping->slice;
    uint64_t dense_moments = 0;
    for (uint32_t i = 0; i < spec->segments_count; i++) {
        struct spot *spot = &striping->spots[i];
        spot->image = offsets[i];
        measure_rows(striping, &spec->segments[i], spot);
        spot->values = take(&size, spot->rows * spot->row_size);
        if (is_dense(&spec->segments[i]))
            dense_moments = max_u64(dense_moments, spec->segments[i].moments);
    }
    striping->counts = take(&size, (spec->segments_count + 1) * sizeof(int64_t));
    striping->dense_moments = take(&size, dense_moments * striping->slice);
    for (uint32_t i = 0; i < spec->segments_count; i++) {
        struct spot *spot = &striping->spots[i];
        spot->moments = take(&size, spec->segments[i].moments * spot->rows * spot->row_size);
    }
    striping->row_versions =
        take(&size, striping->row_versions_count * sizeof(struct version_of_row));
    striping->size = size;
    free(offsets);
    return true;
}

void striping_clear(struct striping *striping)
{
    free(striping->spots);
    *striping = (struct striping){0};
}

struct extent striping_extent(const struct striping *striping, struct range stripes)
{
    uint64_t begin = min_u64(stripes.begin * striping->slice, striping->flat_size);
    uint64_t size = range_length(stripes) * striping->slice;
    return (struct extent){begin, min_u64(size, striping->flat_size - begin)};
}

uint64_t striping_runs(const struct striping *striping, uint32_t segment)
{
    const struct segment *about = &striping->spec->segments[segment];
    return about->role == ROLE_SPARSE_GRADIENT ? about->shape[0] : STRIPES;
}

static struct stripe_run dense_run(const struct striping *striping, uint32_t segment,
                                   uint32_t stripe)
{
    const struct segment *about = &striping->spec->segments[segment];
    uint64_t width = dtype_size(dtype_wide(about->dtype));
    uint64_t start = striping->spots[segment].image;
    uint64_t begin = max_u64(start, stripe * striping->slice);
    uint64_t end = min_u64(start + segment_elements(about) * width, (stripe + 1) * striping->slice);
    if (begin >= end)
        return (struct stripe_run){stripe};
    uint64_t at = begin - stripe * striping->slice;
    return (struct stripe_run){
        stripe,
        (begin - start) / width,
        (end - begin) / width,
        at,
        {striping->dense_moments + at, striping->dense_moments + striping->slice + at}};
}

struct stripe_run striping_run(const struct striping *striping, uint32_t segment, uint64_t number)
{
    const struct segment *about = &striping->spec->segments[segment];
    const struct spot *spot = &striping->spots[segment];
    uint32_t stripe = (uint32_t)(number % STRIPES);
    if (is_dense(about))
        return dense_run(striping, segment, stripe);
    if (about->role == ROLE_CONSTANT) {
        uint64_t size = segment_elements(about) * dtype_size(about->dtype);
        uint64_t first = min_u64(size, stripe * spot->row_size);
        return (struct stripe_run){stripe, first, min_u64(spot->row_size, size - first),
                                   spot->values};
    }
    uint64_t count = spot->row_size / dtype_size(dtype_wide(about->dtype));
    uint64_t at = number / STRIPES * spot->row_size;
    return (struct stripe_run){
        stripe,
        number * count,
        count,
        spot->values + at,
        {spot->moments + at, spot->moments + spot->rows * spot->row_size + at}};
}

bool striping_has_row(const struct striping *striping, const struct row *row)
{
    const struct spec *spec = striping->spec;
    return row->segment < spec->segments_count &&
           spec->segments[row->segment].role == ROLE_SPARSE_GRADIENT &&
           row->index < spec->segments[row->segment].shape[0] &&
           row->size == striping->spots[row->segment].row_size;
}

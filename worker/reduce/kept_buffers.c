#include "worker/reduce/kept_buffers.h"

#include <stdlib.h>
#include <string.h>

void kept_buffers_clear(struct kept_buffers *kept)
{
    free(kept->segments);
    free(kept->offsets);
    buffer_unref(kept->memory);
    *kept = (struct kept_buffers){0};
}

bool kept_buffers_match(const struct kept_buffers *kept, struct tensors tensors)
{
    return kept->memory != NULL && kept->count == tensors.count && kept->on_gpu == tensors.on_gpu &&
           memcmp(kept->segments, tensors.segments, kept->count * sizeof *kept->segments) == 0;
}

static size_t size_of(const struct segment *about)
{
    return segment_elements(about) * dtype_size(about->dtype);
}

static bool make_room(struct kept_buffers *kept, const struct layout *layout,
                      struct tensors tensors)
{
    kept_buffers_clear(kept);
    kept->count = tensors.count;
    kept->on_gpu = tensors.on_gpu;
    kept->segments = calloc(tensors.count, sizeof *kept->segments);
    kept->offsets = calloc(tensors.count, sizeof *kept->offsets);
    if (kept->segments == NULL || kept->offsets == NULL)
        return false;
    uint64_t size = sizeof(double);
    for (uint32_t i = 0; i < tensors.count; i++) {
        kept->segments[i] = tensors.segments[i];
        kept->offsets[i] = size;
        size += sizeof(uint64_t) +
                round_up(size_of(&layout->spec->segments[tensors.segments[i]]), sizeof(uint64_t));
    }
    if (!tensors.on_gpu)
        return (kept->memory = buffer_new_private(size)) != NULL;
    struct device *device = layout->gpu->device;
    if ((kept->memory = device->allocate(device, size)) != NULL)
        device->copy(device, kept->memory->bytes, &(double){1}, sizeof(double));
    return kept->memory != NULL;
}

static uint64_t *mark_of(const struct kept_buffers *kept, uint32_t i)
{
    return (void *)(kept->memory->bytes + kept->offsets[i]);
}

static void *values_of(const struct kept_buffers *kept, uint32_t i)
{
    return mark_of(kept, i) + 1;
}

static void copy_all(const struct kept_buffers *kept, const struct layout *layout,
                     struct tensors tensors, bool back)
{
    for (uint32_t i = 0; i < kept->count; i++) {
        const struct segment *about = &layout->spec->segments[kept->segments[i]];
        struct kernel_call call = {back ? tensors.data[i] : values_of(kept, i),
                                   back ? values_of(kept, i) : tensors.data[i],
                                   segment_elements(about), about->dtype};
        if (kept->on_gpu)
            gpu_queue(layout->gpu, KERNEL_COPY, call);
        else
            memcpy(call.out, call.in, size_of(about));
    }
    gpu_flush(layout->gpu);
}

bool kept_buffers_take(struct kept_buffers *kept, const struct layout *layout,
                       struct tensors tensors)
{
    if (!kept_buffers_match(kept, tensors) && !make_room(kept, layout, tensors))
        return false;
    copy_all(kept, layout, tensors, false);
    return true;
}

void kept_buffers_restore(const struct kept_buffers *kept, const struct layout *layout,
                          struct tensors tensors)
{
    copy_all(kept, layout, tensors, true);
}

static void add_changes_on_gpu(struct kept_buffers *kept, struct accumulator *accumulator,
                               struct tensors tensors)
{
    const struct layout *layout = accumulator->layout;
    kept->stamp++;
    for (uint32_t i = 0; i < kept->count; i++) {
        const struct segment *about = &layout->spec->segments[kept->segments[i]];
        accumulator_prepare(accumulator, kept->segments[i]);
        gpu_queue(layout->gpu, KERNEL_COMPARE,
                  (struct kernel_call){values_of(kept, i), tensors.data[i], segment_elements(about),
                                       about->dtype, .mark = mark_of(kept, i),
                                       .stamp = kept->stamp});
    }
    gpu_flush(layout->gpu);
    for (uint32_t i = 0; i < kept->count; i++)
        accumulator_queue_if(accumulator, kept->segments[i], tensors.data[i], mark_of(kept, i),
                             kept->stamp, (const void *)kept->memory->bytes);
    gpu_flush(layout->gpu);
}

void kept_buffers_add_changes(struct kept_buffers *kept, struct accumulator *accumulator,
                              struct tensors tensors)
{
    if (kept->on_gpu) {
        add_changes_on_gpu(kept, accumulator, tensors);
        return;
    }
    for (uint32_t i = 0; i < kept->count; i++) {
        size_t size = size_of(&accumulator->layout->spec->segments[kept->segments[i]]);
        if (memcmp(values_of(kept, i), tensors.data[i], size) != 0)
            accumulator_add(accumulator, kept->segments[i], tensors.data[i]);
    }
}

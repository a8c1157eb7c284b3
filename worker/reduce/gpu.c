#include "worker/reduce/gpu.h"

#include <stdlib.h>

#include "common/proto/nccl.h"

/* Tensors on the host pass through this much GPU memory. The word for gpu_await() follows it. */
#define SCRATCH_SIZE (4 * MIB)

static unsigned long long *word_of(const struct gpu *gpu)
{
    return (void *)(gpu->scratch->bytes + SCRATCH_SIZE);
}

static void reset_word(struct gpu *gpu)
{
    gpu->device->run(gpu->device, KERNEL_FILL,
                     (struct kernel_call){.out = word_of(gpu), .count = 1, .word = NEVER});
}

static void add_buffer(struct gpu *gpu)
{
    struct device *device = gpu->device;
    struct buffer **all =
        reallocarray(gpu->buffers, gpu->buffers_count + 1, sizeof(struct buffer *));
    if (all == NULL) {
        device_run_out(device);
        return;
    }
    gpu->buffers = all;
    struct buffer *made = device->allocate(device, gpu->size + REGION_ALIGNMENT * MAX_NODE_WORKERS);
    if (made != NULL)
        all[gpu->buffers_count++] = made;
}

bool gpu_reserve(struct gpu *gpu, uint32_t count)
{
    struct device *device = gpu->device;
    while (gpu->buffers_count < count && !device->failed)
        add_buffer(gpu);
    if (device->out_of_memory)
        error_set(&device->error, "%s. Paceline needs %u times %" PRIu64 " MiB there",
                  device->error.text, count, divide_up(gpu->size, MIB));
    return !device->failed;
}

/* Every write to a contribution ends with this, but for the sums of exact mode. */
static void move_marks(const struct gpu *gpu, uint32_t marks)
{
    for (uint32_t i = 0; i < gpu->buckets.count; i++)
        if ((marks >> i & 1) != 0)
            gpu->device->mark(gpu->device, i);
}

bool gpu_reserve_rounded(struct gpu *gpu, size_t size)
{
    if (size > (gpu->rounded == NULL ? 0 : gpu->rounded->size)) {
        buffer_unref(gpu->rounded);
        gpu->rounded = gpu->device->allocate(gpu->device, size);
        /* A bucket's sum waits only for its mark, and must not run before this is zeroed. */
        move_marks(gpu, UINT32_MAX);
    }
    return !gpu->device->failed;
}

bool gpu_resize(struct gpu *gpu, size_t size, struct buckets buckets)
{
    uint32_t count = gpu->buffers_count;
    while (gpu->buffers_count > 0)
        buffer_unref(gpu->buffers[--gpu->buffers_count]);
    gpu->size = size;
    gpu->buckets = buckets;
    return gpu_reserve(gpu, count);
}

bool gpu_init(struct gpu *gpu, struct device *device, size_t size, struct buckets buckets,
              uint32_t segments)
{
    *gpu = (struct gpu){
        .device = device, .size = size, .buckets = buckets, .most_queued = 2 * segments + 1};
    gpu->queued = calloc(gpu->most_queued, sizeof *gpu->queued);
    if (gpu->queued == NULL ||
        (gpu->scratch = device->allocate(device, SCRATCH_SIZE + sizeof(uint64_t))) == NULL ||
        (gpu->table = device->allocate(device, gpu->most_queued * sizeof *gpu->queued)) == NULL)
        return false;
    reset_word(gpu);
    return gpu_reserve(gpu, nccl_buffers(1, false));
}

void gpu_clear(struct gpu *gpu)
{
    EACH (buffer, gpu, buffers)
        buffer_unref(*buffer);
    free(gpu->buffers);
    buffer_unref(gpu->scratch);
    buffer_unref(gpu->rounded);
    buffer_unref(gpu->table);
    free(gpu->queued);
    *gpu = (struct gpu){0};
}

static struct buffer *find_idle(const struct gpu *gpu)
{
    EACH (buffer, gpu, buffers)
        if ((*buffer)->references == 1)
            return *buffer;
    return NULL;
}

bool gpu_is_full(const struct gpu *gpu)
{
    return gpu->device != NULL && find_idle(gpu) == NULL;
}

bool gpu_take(struct gpu *gpu, struct span *span)
{
    struct device *device = gpu->device;
    struct buffer *idle = find_idle(gpu);
    if (idle != NULL)
        *span = span_ref((struct span){idle, 0, gpu->size});
    else if (!device->failed)
        error_set(&device->error,
                  "too little was reserved on the GPU; this is a fault in Paceline");
    device->failed |= idle == NULL;
    return idle != NULL;
}

/* The marks of the buckets that lie in these bytes of any memory. */
static uint32_t marks_in(const struct gpu *gpu, const void *bytes, size_t size)
{
    uintptr_t first = gpu->buffers_count == 0 ? 0 : (uintptr_t)gpu->buffers[0]->bytes;
    return buckets_touched(gpu->buckets, (uintptr_t)bytes - first, size);
}

static uint32_t marks_written(const struct gpu *gpu, enum kernel kernel, struct kernel_call call)
{
    size_t width = kernel == KERNEL_FILL ? sizeof call.word : dtype_size(dtype_wide(call.dtype));
    return marks_in(gpu, call.out, call.count * width);
}

void gpu_queue(struct gpu *gpu, enum kernel kernel, struct kernel_call call)
{
    if (call.count == 0)
        return;
    if (gpu->queued_count == gpu->most_queued)
        gpu_flush(gpu);
    gpu->unread |= kernel == KERNEL_WIDEN || kernel == KERNEL_ACCUMULATE;
    call.not_finite = word_of(gpu);
    gpu->queued[gpu->queued_count++] = (struct kernel_item){call, kernel};
}

void gpu_flush(struct gpu *gpu)
{
    if (gpu == NULL || gpu->queued_count == 0)
        return;
    struct device *device = gpu->device;
    struct kernel_call table = {.in = gpu->table->bytes, .count = gpu->queued_count};
    uint32_t marks = 0;
    EACH (item, gpu, queued) {
        marks |= marks_written(gpu, item->kernel, item->call);
        item->first_piece = table.word;
        table.word += divide_up(item->call.count, PIECE_ELEMENTS);
    }
    gpu->queued_count = 0;
    if (table.count == 1 && gpu->queued->call.mark == NULL) {
        device->run(device, gpu->queued->kernel, gpu->queued->call);
    } else {
        device->copy(device, gpu->table->bytes, gpu->queued, table.count * sizeof *gpu->queued);
        device->run(device, KERNEL_TABLE, table);
    }
    move_marks(gpu, marks);
}

void gpu_take_in(struct gpu *gpu, enum kernel kernel, struct kernel_call call)
{
    struct device *device = gpu->device;
    size_t width = dtype_size(call.dtype);
    size_t wide = dtype_size(dtype_wide(call.dtype));
    gpu->unread = true;
    call.not_finite = word_of(gpu);
    bool is_there = is_on_gpu(device, call.in);
    if (is_there)
        device->run(device, kernel, call);
    for (uint64_t at = 0; !is_there && at < call.count; at += SCRATCH_SIZE / width) {
        struct kernel_call piece = call;
        piece.count = min_u64(SCRATCH_SIZE / width, call.count - at);
        piece.in = gpu->scratch->bytes;
        piece.out = (uint8_t *)call.out + at * wide;
        device->copy(device, gpu->scratch->bytes, (const uint8_t *)call.in + at * width,
                     piece.count * width);
        device->run(device, kernel, piece);
    }
    move_marks(gpu, marks_written(gpu, kernel, call));
}

void gpu_give_out(struct gpu *gpu, struct kernel_call call)
{
    struct device *device = gpu->device;
    size_t width = dtype_size(call.dtype);
    size_t wide = dtype_size(dtype_wide(call.dtype));
    if (is_on_gpu(device, call.out)) {
        device->run(device, KERNEL_NARROW, call);
        return;
    }
    for (uint64_t at = 0; at < call.count; at += SCRATCH_SIZE / width) {
        struct kernel_call piece = call;
        piece.count = min_u64(SCRATCH_SIZE / width, call.count - at);
        piece.in = (const uint8_t *)call.in + at * wide;
        piece.out = gpu->scratch->bytes;
        device->run(device, KERNEL_NARROW, piece);
        device->copy(device, (uint8_t *)call.out + at * width, gpu->scratch->bytes,
                     piece.count * width);
    }
}

void gpu_zero(struct gpu *gpu, uint8_t *out, size_t size)
{
    static const uint64_t zero;
    struct device *device = gpu->device;
    size_t head = min_u64(size, -(uintptr_t)out % sizeof zero);
    size_t tail = (size - head) % sizeof zero;
    device->copy(device, out, &zero, head);
    device->run(device, KERNEL_FILL,
                (struct kernel_call){.out = out + head, .count = (size - head) / sizeof zero});
    device->copy(device, out + size - tail, &zero, tail);
    move_marks(gpu, marks_in(gpu, out, size));
}

void gpu_combine(struct gpu *gpu, const struct table *table, uint64_t offset, struct span out,
                 struct span in)
{
    uint64_t region_begin = 0;
    EACH (region, table, regions) {
        uint64_t from = max_u64(region_begin, offset);
        uint64_t to = min_u64(region_begin + region->size, offset + out.size);
        if (from < to)
            gpu->device->run(gpu->device, KERNEL_COMBINE,
                             (struct kernel_call){span_bytes(out) + (from - offset),
                                                  span_bytes(in) + (from - offset),
                                                  (to - from) / dtype_size(region->dtype),
                                                  region->dtype});
        region_begin += region->size;
    }
}

uint64_t gpu_await(struct gpu *gpu)
{
    uint64_t word = NEVER;
    if (!gpu->unread)
        return NEVER;
    gpu->unread = false;
    gpu->device->copy(gpu->device, &word, word_of(gpu), sizeof word);
    if (word != NEVER)
        reset_word(gpu);
    return gpu->device->failed ? NEVER : word;
}

void copy_anywhere(struct device *device, void *out, const void *in, size_t size, bool stream)
{
    if (is_on_gpu(device, out) || is_on_gpu(device, in))
        device->copy(device, out, in, size);
    else
        copy_part(out, in, size, stream);
}

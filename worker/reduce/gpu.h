/* gpu.h: a job's buffers on its GPU, and arithmetic between those and any memory of the program's.
 *
 * A failure is kept in `device->failed`. Check it before passing on anything from the GPU. */
#ifndef PACE_WORKER_REDUCE_GPU_H
#define PACE_WORKER_REDUCE_GPU_H

#include "common/tensor/reduce.h"
#include "worker/reduce/buckets.h"

/* Zeroed without a GPU. */
struct gpu {
    struct device *device;
    size_t size;            /* Of a contribution. */
    struct buckets buckets; /* Of the first buffer. */
    struct buffer **buffers;
    uint32_t buffers_count;
    struct buffer *scratch;
    struct buffer *rounded; /* Where NCCL adds gradients as bfloat16. NULL until that is wanted. */
    /* The kernels that gpu_flush() will launch, and the place of their table on the GPU. */
    struct kernel_item *queued;
    uint32_t queued_count, most_queued;
    struct buffer *table;
    bool unread; /* Something has been added since the last gpu_await(). */
};

/* Borrows the device. Call gpu_clear() on failure too. */
bool gpu_init(struct gpu *gpu, struct device *device, size_t size, struct buckets buckets,
              uint32_t segments);
void gpu_clear(struct gpu *gpu);

static inline bool gpu_has_failed(const struct gpu *gpu)
{
    return gpu->device != NULL && gpu->device->failed;
}

/* Reserves `count` contribution-sized buffers in all. Call it before the first slot, since a
 * framework's allocator may leave no room later. */
bool gpu_reserve(struct gpu *gpu, uint32_t count);

/* Likewise makes `rounded` hold this many bytes. */
bool gpu_reserve_rounded(struct gpu *gpu, size_t size);

/* Replaces those buffers with ones of another size. None may be in use. */
bool gpu_resize(struct gpu *gpu, size_t size, struct buckets buckets);

/* Gives a reference to one of those buffers. Past its end there is room to round each NCCL rank's
 * slice up to REGION_ALIGNMENT. */
bool gpu_take(struct gpu *gpu, struct span *span);

/* Whether all are taken. False without a GPU. */
bool gpu_is_full(const struct gpu *gpu);

/* Puts a kernel off until gpu_flush(), which launches all as one. So none may write what another
 * uses. All its pointers are to the GPU. If the input of KERNEL_WIDEN or KERNEL_ACCUMULATE is not
 * finite, gpu_await() returns the call's `word`. */
void gpu_queue(struct gpu *gpu, enum kernel kernel, struct kernel_call call);

/* Accepts NULL. */
void gpu_flush(struct gpu *gpu);

/* Runs KERNEL_WIDEN or KERNEL_ACCUMULATE on an input in any memory. */
void gpu_take_in(struct gpu *gpu, enum kernel kernel, struct kernel_call call);

/* Runs KERNEL_NARROW into any memory. */
void gpu_give_out(struct gpu *gpu, struct kernel_call call);

/* The address in the GPU need not be aligned. */
void gpu_zero(struct gpu *gpu, uint8_t *out, size_t size);

/* Adds `in` to `out`. Both are the bytes of a contribution from `offset`. */
void gpu_combine(struct gpu *gpu, const struct table *table, uint64_t offset, struct span out,
                 struct span in);

/* Waits for the additions so far. Returns the lowest word of those that were not finite, or NEVER.
 */
uint64_t gpu_await(struct gpu *gpu);

/* Whether the address is in the memory of the job's GPU. `device` may be NULL. */
static inline bool is_on_gpu(struct device *device, const void *address)
{
    return device != NULL && address != NULL && device->holds(device, address);
}

/* copy_part(), between any memory. `device` may be NULL. */
void copy_anywhere(struct device *device, void *out, const void *in, size_t size, bool stream);

#endif

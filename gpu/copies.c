/* Moving bytes between the host and a GPU. The host waits for single events, never for the GPU. */
#include <stdlib.h>
#include <utlist.h>

#include "common/tensor/kernels.h"
#include "gpu/cuda_device.h"

bool copies_holds(struct device *device, const void *address)
{
    struct cuda_device *cuda = cuda_enter(device);
    CUpointer_attribute wanted[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                    CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int ordinal = 0;
    /* A GPU that has failed takes everything, so that the host never reads a GPU's address. */
    if (cuda == NULL)
        return true;
    bool known = CUDA(cuda, cuPointerGetAttributes, COUNT_OF(wanted), wanted,
                      (void *[]){&type, &ordinal}, (CUdeviceptr)address);
    cuda_leave(cuda);
    if (known && type == CU_MEMORYTYPE_DEVICE && ordinal != device->ordinal) {
        device->failed = true;
        error_set(&device->error,
                  "a tensor is on GPU %d, but the job is on GPU %d; call cudaSetDevice(pace_gpu()) "
                  "before allocating",
                  ordinal, device->ordinal);
    }
    return device->failed || type == CU_MEMORYTYPE_DEVICE || type == CU_MEMORYTYPE_UNIFIED;
}

/* Small uploads share a stage, so that the host seldom waits. */
static void stage_up(struct cuda_device *cuda, uint8_t *out, const uint8_t *in, size_t size)
{
    for (size_t at = 0, piece; at < size; at += piece) {
        piece = min_u64(STAGE_SIZE, size - at);
        if (cuda->staged + piece > STAGE_SIZE) {
            cuda->stage ^= 1;
            cuda->staged = 0;
            CUDA(cuda, cuEventSynchronize, cuda->stages[cuda->stage].free);
        }
        struct stage *stage = &cuda->stages[cuda->stage];
        if (cuda->device.failed)
            return;
        copy_part(stage->bytes + cuda->staged, in + at, piece, false);
        CUDA(cuda, cuMemcpyHtoDAsync, (CUdeviceptr)(out + at), stage->bytes + cuda->staged, piece,
             cuda->callers);
        CUDA(cuda, cuEventRecord, stage->free, cuda->callers);
        cuda->staged += round_up(piece, 64);
    }
}

/* Uploads that still use the stages are ahead on the same stream. */
static void stage_down(struct cuda_device *cuda, uint8_t *out, const uint8_t *in, size_t size)
{
    size_t pieces = divide_up(size, STAGE_SIZE);
    for (size_t i = 0; i <= pieces; i++) {
        const struct stage *next = &cuda->stages[i % 2];
        const struct stage *last = &cuda->stages[(i + 1) % 2];
        size_t at = i * STAGE_SIZE;
        if (i < pieces && CUDA(cuda, cuMemcpyDtoHAsync, next->bytes, (CUdeviceptr)(in + at),
                               min_u64(STAGE_SIZE, size - at), cuda->callers))
            CUDA(cuda, cuEventRecord, next->free, cuda->callers);
        at -= STAGE_SIZE;
        if (i > 0 && CUDA(cuda, cuEventSynchronize, last->free))
            copy_part(out + at, last->bytes, min_u64(STAGE_SIZE, size - at), size >= STREAM_FROM);
    }
}

void copies_copy(struct device *device, void *out, const void *in, size_t size)
{
    struct cuda_device *cuda = size == 0 ? NULL : cuda_enter(device);
    if (cuda == NULL)
        return;
    if (!copies_holds(device, in))
        stage_up(cuda, out, in, size);
    else if (!copies_holds(device, out))
        stage_down(cuda, out, in, size);
    else
        CUDA(cuda, cuMemcpyDtoDAsync, (CUdeviceptr)out, (CUdeviceptr)in, size, cuda->callers);
    cuda_leave(cuda);
}

/* Pinning takes long, so a buffer stays pinned for as long as its pool keeps it. */
static bool pin(struct cuda_device *cuda, struct buffer *buffer)
{
    struct pin *pin;
    DL_SEARCH_SCALAR(cuda->pins, pin, buffer, buffer);
    if (pin != NULL || buffer->fd < 0 || (pin = malloc(sizeof *pin)) == NULL)
        return pin != NULL && pin->registered;
    unsigned flags = buffer->read_only ? CU_MEMHOSTREGISTER_READ_ONLY : 0;
    CUresult result = cuda->driver.cuMemHostRegister(buffer->bytes, buffer->size, flags);
    if (result != CUDA_SUCCESS)
        cuda->device.unpinned = driver_describe(&cuda->driver, result);
    *pin = (struct pin){buffer, result == CUDA_SUCCESS};
    buffer_keep(buffer);
    DL_PREPEND(cuda->pins, pin);
    return pin->registered;
}

void copies_unpin(struct cuda_device *cuda, bool all)
{
    struct pin *pin;
    struct pin *following;
    DL_FOREACH_SAFE (cuda->pins, pin, following) {
        if (!all && !pin->buffer->retired)
            continue;
        if (pin->registered)
            cuda->driver.cuMemHostUnregister(pin->buffer->bytes);
        DL_DELETE(cuda->pins, pin);
        buffer_unkeep(pin->buffer);
        free(pin);
    }
}

static void await_own_stream(struct cuda_device *cuda)
{
    CUDA(cuda, cuEventRecord, cuda->finished, cuda->own);
    CUDA(cuda, cuEventSynchronize, cuda->finished);
}

void copies_unload(struct device *device, struct span out, const void *in, uint32_t marks)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return;
    if (pin(cuda, out.buffer)) {
        cuda_follow_marks(cuda, marks);
        CUDA(cuda, cuMemcpyDtoHAsync, span_bytes(out), (CUdeviceptr)in, out.size, cuda->own);
        await_own_stream(cuda);
    } else {
        stage_down(cuda, span_bytes(out), in, out.size);
    }
    cuda_leave(cuda);
}

void copies_upload(struct device *device, void *out, struct span in)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return;
    if (pin(cuda, in.buffer)) {
        cuda_follow_marks(cuda, 0);
        CUDA(cuda, cuMemcpyHtoDAsync, (CUdeviceptr)out, span_bytes(in), in.size, cuda->own);
        await_own_stream(cuda);
    } else {
        stage_up(cuda, out, span_bytes(in), in.size);
    }
    cuda_leave(cuda);
}

/* A GPU's NCCL communicator at work: joining, launching and aborting, none of which waits for a
 * peer. */
#include <stdlib.h>
#include <string.h>

#include "common/os/clock.h"
#include "common/os/thread.h"
#include "gpu/cuda_device.h"

/* NCCL takes memory when it joins and in its first sum, when a framework's allocator may have
 * filled the GPU. So about as much as it needs is held whenever it has not taken its own. */
#define RESERVE_SIZE (512 * MIB)

/* An abort takes half a second, unless it waits for a frozen peer. */
enum { LONGEST_ABORT_MS = 10000, ABORT_AT_CLOSE_MS = 2000 };

static void take_reserve(struct cuda_device *cuda)
{
    if (cuda->nccl.reserve == 0 &&
        cuda->driver.cuMemAlloc(&cuda->nccl.reserve, RESERVE_SIZE) != CUDA_SUCCESS)
        cuda->nccl.reserve = 0;
}

static void drop_reserve(struct cuda_device *cuda)
{
    if (cuda->nccl.reserve != 0)
        cuda->driver.cuMemFree(cuda->nccl.reserve);
    cuda->nccl.reserve = 0;
}

static enum nccl_status broken(struct device *device)
{
    device->problem = device->error;
    return NCCL_STATUS_FAILED;
}

static void *run_abort(void *argument)
{
    struct cuda_device *cuda = argument;
    if (cuda->driver.cuCtxPushCurrent(cuda->context) != CUDA_SUCCESS)
        return NULL;
    communicator_abort(&cuda->nccl.aborted);
    if (cuda->nccl.has_launched)
        take_reserve(cuda);
    cuda_leave(cuda);
    return NULL;
}

/* Whether no abort is under way, after waiting that long for it. */
static bool finish_abort(struct collectives *nccl, uint64_t wait_ms)
{
    nccl->is_aborting = nccl->is_aborting && !thread_join(nccl->aborter, wait_ms);
    return !nccl->is_aborting;
}

/* The last communicator goes first, so that there is one abort at a time and room for this one. */
static enum nccl_status begin_joining(struct cuda_device *cuda)
{
    struct collectives *nccl = &cuda->nccl;
    if (!finish_abort(nccl, 0)) {
        error_set(&cuda->device.problem,
                  "NCCL's last abort has not ended, as when a worker is frozen");
        return clock_now_ms() - nccl->aborted_at_ms < LONGEST_ABORT_MS ? NCCL_STATUS_BUSY
                                                                       : NCCL_STATUS_FAILED;
    }
    drop_reserve(cuda);
    nccl->activity = NCCL_JOINING;
    nccl->has_launched = false;
    return communicator_join(&nccl->communicator, &cuda->device.problem);
}

enum nccl_status collectives_join(struct device *device, uint8_t id[COMMUNICATOR_ID_SIZE],
                                  uint32_t rank, uint32_t size)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return broken(device);
    cuda->nccl.activity = NCCL_NAMED;
    enum nccl_status nccl_status =
        communicator_name(&cuda->nccl.communicator, id, rank, size, &device->problem);
    if (nccl_status == NCCL_STATUS_DONE)
        nccl_status = begin_joining(cuda);
    cuda_leave(cuda);
    return nccl_status;
}

static enum nccl_status launch_group(struct cuda_device *cuda)
{
    struct collectives *nccl = &cuda->nccl;
    const struct collective_call *first = &nccl->calls[nccl->launched];
    size_t count = first->marks != 0 ? 1 : nccl->calls_count - nccl->launched;
    cuda_follow_marks(cuda, first->marks);
    for (const struct collective_call *call = first; call < first + count; call++)
        if (call->unrounded != NULL)
            cuda_launch(cuda, cuda->own, KERNEL_NARROW,
                        (struct kernel_call){call->out, call->unrounded,
                                             call->size / dtype_size(call->dtype), call->dtype,
                                             .factor = 1});
    nccl->launched += count;
    return communicator_call(&nccl->communicator, first, count, cuda->own, &cuda->device.problem);
}

/* Nothing may follow a group on the stream until NCCL has put it there. */
static enum nccl_status follow_launch(struct cuda_device *cuda, enum nccl_status nccl_status)
{
    while (nccl_status == NCCL_STATUS_DONE && cuda->nccl.launched < cuda->nccl.calls_count)
        nccl_status = launch_group(cuda);
    if (nccl_status != NCCL_STATUS_DONE)
        return nccl_status;
    cuda->nccl.activity = NCCL_RUNNING;
    return CUDA(cuda, cuEventRecord, cuda->finished, cuda->own) ? NCCL_STATUS_BUSY
                                                                : broken(&cuda->device);
}

enum nccl_status collectives_communicate(struct device *device, const struct collective_call *calls,
                                         size_t count)
{
    struct collectives *nccl = &((struct cuda_device *)device)->nccl;
    free(nccl->calls);
    if ((nccl->calls = calloc(count + 1, sizeof *calls)) == NULL)
        device_run_out(device);
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL || nccl->calls == NULL)
        return broken(device);
    memcpy(nccl->calls, calls, count * sizeof *calls);
    nccl->calls_count = count;
    nccl->launched = 0;
    nccl->activity = NCCL_LAUNCHING;
    nccl->has_launched = true;
    drop_reserve(cuda);
    enum nccl_status nccl_status = follow_launch(cuda, NCCL_STATUS_DONE);
    cuda_leave(cuda);
    return nccl_status;
}

static enum nccl_status poll_stream(struct cuda_device *cuda)
{
    CUresult result = cuda->driver.cuEventQuery(cuda->finished);
    if (result == CUDA_ERROR_NOT_READY)
        return NCCL_STATUS_BUSY;
    if (!cuda_check(cuda, result, "NCCL"))
        return broken(&cuda->device);
    /* Kernels that NCCL has given up on end as if they had worked. */
    return communicator_poll(&cuda->nccl.communicator, &cuda->device.problem);
}

static enum nccl_status poll_communicator(struct cuda_device *cuda)
{
    struct collectives *nccl = &cuda->nccl;
    enum nccl_status nccl_status = communicator_poll(&nccl->communicator, &cuda->device.problem);
    if (nccl->activity == NCCL_LAUNCHING)
        return follow_launch(cuda, nccl_status);
    if (nccl->activity == NCCL_JOINING && nccl_status == NCCL_STATUS_DONE)
        take_reserve(cuda);
    return nccl->activity == NCCL_RUNNING && nccl_status == NCCL_STATUS_DONE ? poll_stream(cuda)
                                                                             : nccl_status;
}

enum nccl_status collectives_poll(struct device *device)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return broken(device);
    enum nccl_status nccl_status =
        cuda->nccl.activity == NCCL_NAMED ? begin_joining(cuda) : poll_communicator(cuda);
    if (nccl_status == NCCL_STATUS_DONE)
        cuda->nccl.activity = NCCL_IDLE;
    cuda_leave(cuda);
    return nccl_status;
}

/* NCCL first tells its kernels to end, and then waits for its threads, which may wait for a peer.
 * Only the first part concerns the caller. Even a GPU that has failed has those threads. */
void collectives_abort(struct device *device)
{
    struct cuda_device *cuda = (struct cuda_device *)device;
    struct collectives *nccl = &cuda->nccl;
    enum nccl_activity activity = nccl->activity;
    nccl->activity = NCCL_IDLE;
    if (nccl->communicator.comm == NULL)
        return;
    nccl->aborted = nccl->communicator;
    nccl->communicator.comm = NULL;
    nccl->aborted_at_ms = clock_now_ms();
    nccl->is_aborting = thread_start(&nccl->aborter, run_abort, cuda);
    if (!nccl->is_aborting)
        run_abort(cuda);
    /* A kernel may yet be put on the stream, until NCCL's threads have ended. */
    if (activity == NCCL_LAUNCHING)
        finish_abort(nccl, NEVER);
    /* The aborted kernels may still be writing to memory that is about to be used again. */
    if (activity < NCCL_LAUNCHING || cuda_enter(device) == NULL)
        return;
    if (CUDA(cuda, cuEventRecord, cuda->finished, cuda->own))
        CUDA(cuda, cuEventSynchronize, cuda->finished);
    cuda_leave(cuda);
}

bool collectives_close(struct cuda_device *cuda)
{
    collectives_abort(&cuda->device);
    if (!finish_abort(&cuda->nccl, ABORT_AT_CLOSE_MS)) {
        pthread_detach(cuda->nccl.aborter);
        return false;
    }
    free(cuda->nccl.calls);
    if (cuda->driver.cuCtxPushCurrent(cuda->context) == CUDA_SUCCESS) {
        drop_reserve(cuda);
        cuda_leave(cuda);
    }
    return true;
}

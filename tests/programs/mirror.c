#include "mirror.h"

#include <stdlib.h>
#include <string.h>

#include "script.h"

#ifdef WITH_CUDA
#include "gpu/driver.h"

static struct driver driver;
static CUstream stream;
static CUevent event;

/* A faulty GPU is the library's to report, so the copies' own failures are passed over. */
static void await_stream(void)
{
    driver.cuEventRecord(event, stream);
    driver.cuEventSynchronize(event);
}

void *mirror_open(pace_job *job, int gpu)
{
    struct error error;
    CUdevice device;
    CUcontext context;
    bool wrong = cue("WRONG_GPU", 0);
    if (gpu < 0 || !driver_open(&driver, &error) ||
        driver.cuDeviceGet(&device, gpu + wrong) != CUDA_SUCCESS)
        return NULL;
    if (driver.cuDevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS ||
        driver.cuCtxPushCurrent(context) != CUDA_SUCCESS ||
        driver.cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) != CUDA_SUCCESS ||
        driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS)
        abort();
    if (!wrong && job != NULL)
        pace_job_set_stream(job, stream);
    return stream;
}

struct mirror mirror_new(void *host, size_t size)
{
    struct mirror mirror = {host};
    if (stream == NULL || size == 0)
        return mirror;
    if (driver.cuMemAlloc((void *)&mirror.shown, size) != CUDA_SUCCESS ||
        driver.cuMemHostAlloc(&mirror.pinned, size, 0) != CUDA_SUCCESS)
        abort();
    mirror_put(mirror, host, size);
    return mirror;
}

void *mirror_put(struct mirror mirror, const void *host, size_t size)
{
    if (mirror.pinned != NULL && size > 0) {
        await_stream();
        memcpy(mirror.pinned, host, size);
        driver.cuMemcpyHtoDAsync((CUdeviceptr)mirror.shown, mirror.pinned, size, stream);
    }
    return mirror.shown;
}

void mirror_get(struct mirror mirror, void *host, size_t size)
{
    if (mirror.pinned == NULL || size == 0)
        return;
    driver.cuMemcpyDtoHAsync(mirror.pinned, (CUdeviceptr)mirror.shown, size, stream);
    await_stream();
    memcpy(host, mirror.pinned, size);
}

#else

void *mirror_open(pace_job *job, int gpu)
{
    (void)job;
    (void)gpu;
    return NULL;
}

struct mirror mirror_new(void *host, size_t size)
{
    (void)size;
    return (struct mirror){host};
}

void *mirror_put(struct mirror mirror, const void *host, size_t size)
{
    (void)host;
    (void)size;
    return mirror.shown;
}

void mirror_get(struct mirror mirror, void *host, size_t size)
{
    (void)mirror;
    (void)host;
    (void)size;
}

#endif

/* Devices, their primary contexts, and each thread's stack of them. */
#include <stdlib.h>

#include "tests/gpu_double/cuda/internals.h"

enum { MOST_GPUS = 64, DEEPEST_STACK = 16 };

pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;

static struct CUctx_st contexts[MOST_GPUS];
static int visible;
static bool started, inherited;
static _Thread_local CUcontext stack[DEEPEST_STACK];
static _Thread_local size_t depth;

CUresult unlocking(CUresult result)
{
    pthread_mutex_unlock(&driver_lock);
    return result;
}

CUresult driver_status(void)
{
    return started && !inherited ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUcontext current_context(void)
{
    return depth == 0 ? NULL : stack[depth - 1];
}

CUresult context_status(CUcontext context)
{
    if (driver_status() != CUDA_SUCCESS)
        return driver_status();
    if (context == NULL)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (context->retained == 0)
        return CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return context->faulted ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

static void add_device(int gpu)
{
    contexts[visible].ordinal = visible;
    contexts[visible++].gpu = gpu;
}

/* The list ends at its first entry that names no GPU. */
static void find_devices(void)
{
    int gpus = (int)min_u64(setting("GPUS", 8), MOST_GPUS);
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (int gpu = 0; list == NULL && gpu < gpus; gpu++)
        add_device(gpu);
    while (list != NULL && visible < MOST_GPUS) {
        char *rest = NULL;
        long gpu = strtol(list, &rest, 10);
        if (rest == list || gpu < 0 || gpu >= gpus)
            return;
        add_device((int)gpu);
        list = *rest == ',' ? rest + 1 : NULL;
    }
}

/* A child of a process that has started the driver cannot use it. */
static void disinherit(void)
{
    inherited = true;
    pthread_mutex_init(&driver_lock, NULL);
}

static CUresult start(void)
{
    if (started)
        return driver_status();
    find_devices();
    if (visible == 0)
        return CUDA_ERROR_NO_DEVICE;
    pthread_atfork(NULL, NULL, disinherit);
    started = true;
    return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags)
{
    return LOCKED(flags == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE, start());
}

CUresult cuDriverGetVersion(int *version)
{
    *version = (int)setting("DRIVER_VERSION", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count)
{
    return LOCKED(driver_status(), (*count = visible, CUDA_SUCCESS));
}

static CUresult device_status(CUdevice device)
{
    if (driver_status() != CUDA_SUCCESS)
        return driver_status();
    return device >= 0 && device < visible ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    return LOCKED(device_status(ordinal), (*device = ordinal, CUDA_SUCCESS));
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device)
{
    int capability = (int)setting("GPU_CAPABILITY", 90);
    bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    if (!major && attribute != CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        violation("the double does not know device attribute %d", (int)attribute);
    *value = major ? capability / 10 : capability % 10;
    return LOCKED(device_status(device), CUDA_SUCCESS);
}

static CUresult retain(CUcontext *context, CUdevice device)
{
    *context = &contexts[device];
    contexts[device].retained++;
    counter_set(COUNTER_LAST_ORDINAL, (uint64_t)device);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
    return LOCKED(device_status(device), retain(context, device));
}

static CUresult release(CUcontext context)
{
    if (context->retained == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (--context->retained == 0) {
        await_whole_device();
        regions_drop(context);
    }
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device)
{
    return LOCKED(device_status(device), release(&contexts[device]));
}

static CUresult push(CUcontext context)
{
    if (context == NULL || context->retained == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    if (depth == DEEPEST_STACK)
        violation("%d contexts have been pushed and not popped", DEEPEST_STACK);
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context)
{
    return LOCKED(driver_status(), push(context));
}

CUresult cuCtxPopCurrent(CUcontext *context)
{
    if (depth == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    depth--;
    if (context != NULL)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult double_current_gpu(CUcontext *context, int *gpu)
{
    *context = current_context();
    *gpu = *context == NULL ? -1 : (*context)->gpu;
    return IN_CONTEXT(CUDA_SUCCESS);
}

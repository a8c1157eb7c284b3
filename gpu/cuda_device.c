/* A real GPU: its context, memory, kernels and streams. */
#include "gpu/cuda_device.h"

#include <stdatomic.h>
#include <stdlib.h>

/* Enough blocks to fill the largest GPU several times over. */
enum { BLOCK_THREADS = 256, MOST_BLOCKS = 8192 };

/* gpu/kernels.cu, as the build has compiled it for each architecture. */
__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "kernels_image: .incbin \"" KERNELS_IMAGE "\"\n"
        ".popsection");
extern const uint8_t kernels_image[] __attribute__((visibility("hidden")));

bool cuda_check(struct cuda_device *cuda, CUresult result, const char *call)
{
    struct device *device = &cuda->device;
    if (result == CUDA_SUCCESS || device->failed)
        return !device->failed;
    device->failed = true;
    device->out_of_memory = result == CUDA_ERROR_OUT_OF_MEMORY;
    return FAIL(&device->error, "GPU %d has failed in %s: %s; %s", device->ordinal, call,
                driver_describe(&cuda->driver, result).text,
                device->out_of_memory
                    ? "lower micro_batch, or see with `nvidia-smi` what else uses its memory"
                    : "CUDA_LAUNCH_BLOCKING=1 finds a faulty kernel, and `dmesg` a faulty GPU");
}

/* The program may have another context current, or none, and finds it as it was. */
struct cuda_device *cuda_enter(struct device *device)
{
    struct cuda_device *cuda = (struct cuda_device *)device;
    return CUDA(cuda, cuCtxPushCurrent, cuda->context) ? cuda : NULL;
}

void cuda_leave(struct cuda_device *cuda)
{
    cuda->driver.cuCtxPopCurrent(&(CUcontext){NULL});
}

static void order(struct cuda_device *cuda, CUstream earlier, CUstream later)
{
    CUDA(cuda, cuEventRecord, cuda->handover, earlier);
    CUDA(cuda, cuStreamWaitEvent, later, cuda->handover, 0);
}

void cuda_follow_marks(struct cuda_device *cuda, uint32_t marks)
{
    if (marks == 0)
        order(cuda, cuda->callers, cuda->own);
    for (uint32_t i = 0; i < DEVICE_MARKS; i++)
        if ((marks >> i & 1) != 0)
            CUDA(cuda, cuStreamWaitEvent, cuda->own, cuda->marks[i], 0);
}

static void set_mark(struct device *device, uint32_t mark)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return;
    CUDA(cuda, cuEventRecord, cuda->marks[mark], cuda->callers);
    cuda_leave(cuda);
}

static bool has_passed(struct device *device, uint32_t mark)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return true;
    CUresult result = cuda->driver.cuEventQuery(cuda->marks[mark]);
    if (result != CUDA_ERROR_NOT_READY)
        cuda_check(cuda, result, "cuEventQuery");
    cuda_leave(cuda);
    return result != CUDA_ERROR_NOT_READY;
}

void cuda_launch(struct cuda_device *cuda, CUstream stream, enum kernel kernel,
                 struct kernel_call call)
{
    uint64_t useful = kernel == KERNEL_TABLE ? call.word : divide_up(call.count, BLOCK_THREADS);
    unsigned blocks = (unsigned)min_u64(MOST_BLOCKS, useful);
    CUDA(cuda, cuLaunchKernel, cuda->kernels[kernel], blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, stream,
         (void *[]){&call}, NULL);
}

static void run(struct device *device, enum kernel kernel, struct kernel_call call)
{
    struct cuda_device *cuda = call.count == 0 ? NULL : cuda_enter(device);
    if (cuda == NULL)
        return;
    cuda_launch(cuda, cuda->callers, kernel, call);
    cuda_leave(cuda);
}

struct allocation {
    struct buffer buffer;
    struct cuda_device *cuda;
};

static void destroy_allocation(struct buffer *buffer)
{
    struct cuda_device *cuda = ((struct allocation *)buffer)->cuda;
    if (cuda->driver.cuCtxPushCurrent(cuda->context) == CUDA_SUCCESS) {
        cuda->driver.cuMemFree((CUdeviceptr)buffer->bytes);
        cuda_leave(cuda);
    }
    free(buffer);
}

static struct buffer *allocate(struct device *device, size_t size)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return NULL;
    struct allocation *made = malloc(sizeof *made);
    size_t words = divide_up(size, sizeof(uint64_t));
    void *bytes = NULL;
    if (made == NULL)
        device_run_out(device);
    bool ok = CUDA(cuda, cuMemAlloc, (void *)&bytes, words * sizeof(uint64_t));
    cuda_leave(cuda);
    if (!ok || made == NULL) {
        free(made);
        return NULL;
    }
    *made = (struct allocation){
        {.bytes = bytes, .size = size, .fd = -1, .references = 1, .destroy = destroy_allocation},
        cuda};
    run(device, KERNEL_FILL, (struct kernel_call){.out = bytes, .count = words});
    return &made->buffer;
}

static bool load_kernels(struct cuda_device *cuda)
{
#define KERNEL_NAME(constant, name) #name,
    static const char *const names[] = {KERNELS(KERNEL_NAME)};
    int version = 0;
    CUresult result = cuda->driver.cuModuleLoadData(&cuda->module, kernels_image);
    /* A kernel that is loaded at its first launch would wait for those that are running. */
    for (size_t i = 0; result == CUDA_SUCCESS && i < KERNEL_COUNT; i++)
        result = cuda->driver.cuModuleGetFunction(&cuda->kernels[i], cuda->module, names[i]);
    if (cuda_check(cuda, result, "cuModuleLoadData") || cuda->device.out_of_memory)
        return !cuda->device.failed;
    cuda->driver.cuDriverGetVersion(&version);
    return FAIL(&cuda->device.error,
                "GPU %d cannot run Paceline's kernels: %s. They were built with CUDA %d.%d, and "
                "the driver is for CUDA %d.%d; build Paceline with a toolkit that suits the driver "
                "and the GPU",
                cuda->device.ordinal, driver_describe(&cuda->driver, result).text,
                CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10, version / 1000, version % 1000 / 10);
}

static void equip(struct cuda_device *cuda)
{
    if (!load_kernels(cuda))
        return;
    /* A blocking stream would hold up the default one while NCCL waits for a dead peer. */
    CUDA(cuda, cuStreamCreate, &cuda->own, CU_STREAM_NON_BLOCKING);
    CUDA(cuda, cuEventCreate, &cuda->handover, CU_EVENT_DISABLE_TIMING);
    CUDA(cuda, cuEventCreate, &cuda->finished, CU_EVENT_DISABLE_TIMING);
    for (size_t i = 0; i < DEVICE_MARKS; i++)
        CUDA(cuda, cuEventCreate, &cuda->marks[i], CU_EVENT_DISABLE_TIMING);
    for (size_t i = 0; i < COUNT_OF(cuda->stages); i++) {
        CUDA(cuda, cuMemHostAlloc, (void **)&cuda->stages[i].bytes, STAGE_SIZE, 0);
        CUDA(cuda, cuEventCreate, &cuda->stages[i].free, CU_EVENT_DISABLE_TIMING);
    }
}

int device_count(int ordinal, struct error *error)
{
    struct driver driver;
    return driver_open(&driver, error) ? driver_count(&driver, ordinal, error) : 0;
}

struct device *device_open(int ordinal, struct error *error)
{
    struct cuda_device *cuda = calloc(1, sizeof *cuda);
    if (cuda == NULL || !driver_open(&cuda->driver, error) ||
        driver_count(&cuda->driver, ordinal, error) == 0) {
        if (cuda == NULL)
            error_set(error, "out of memory");
        free(cuda);
        return NULL;
    }
    cuda->device = (struct device){.ordinal = ordinal,
                                   .allocate = allocate,
                                   .holds = copies_holds,
                                   .run = run,
                                   .copy = copies_copy,
                                   .mark = set_mark,
                                   .has_passed = has_passed,
                                   .copy_to_host = copies_unload,
                                   .upload = copies_upload,
                                   .join = collectives_join,
                                   .communicate = collectives_communicate,
                                   .poll = collectives_poll,
                                   .abort = collectives_abort};
    /* The primary context is that of the CUDA runtime, and so of the program's tensors. */
    CUDA(cuda, cuDeviceGet, &cuda->handle, ordinal);
    CUDA(cuda, cuDevicePrimaryCtxRetain, &cuda->context, cuda->handle);
    if (cuda_enter(&cuda->device) != NULL) {
        equip(cuda);
        cuda_leave(cuda);
    }
    if (!cuda->device.failed)
        return &cuda->device;
    *error = cuda->device.error;
    device_close(&cuda->device);
    return NULL;
}

static void strip(struct cuda_device *cuda)
{
    const struct driver *driver = &cuda->driver;
    CUevent events[] = {cuda->handover, cuda->finished, cuda->stages[0].free, cuda->stages[1].free};
    copies_unpin(cuda, true);
    for (size_t i = 0; i < COUNT_OF(cuda->stages); i++)
        if (cuda->stages[i].bytes != NULL)
            driver->cuMemFreeHost(cuda->stages[i].bytes);
    for (size_t i = 0; i < COUNT_OF(events); i++)
        if (events[i] != NULL)
            driver->cuEventDestroy(events[i]);
    for (size_t i = 0; i < DEVICE_MARKS && cuda->marks[i] != NULL; i++)
        driver->cuEventDestroy(cuda->marks[i]);
    if (cuda->own != NULL)
        driver->cuStreamDestroy(cuda->own);
    if (cuda->module != NULL)
        driver->cuModuleUnload(cuda->module);
}

void device_close(struct device *device)
{
    struct cuda_device *cuda = (struct cuda_device *)device;
    if (cuda != NULL && cuda->context != NULL) {
        if (!collectives_close(cuda)) {
            /* NCCL may still use it, so it is kept, and kept reachable, until the process exits. */
            static struct cuda_device *_Atomic abandoned;
            cuda->abandoned_before = atomic_exchange(&abandoned, cuda);
            return;
        }
        bool current = cuda->driver.cuCtxPushCurrent(cuda->context) == CUDA_SUCCESS;
        strip(cuda);
        if (current)
            cuda_leave(cuda);
        cuda->driver.cuDevicePrimaryCtxRelease(cuda->handle);
    }
    free(cuda);
}

void device_set_stream(struct device *device, void *stream)
{
    struct cuda_device *cuda = (struct cuda_device *)device;
    if (cuda->callers == stream || cuda_enter(device) == NULL)
        return;
    order(cuda, cuda->callers, stream);
    cuda->callers = stream;
    cuda_leave(cuda);
}

void device_trim(struct device *device)
{
    struct cuda_device *cuda = cuda_enter(device);
    if (cuda == NULL)
        return;
    copies_unpin(cuda, false);
    cuda_leave(cuda);
}

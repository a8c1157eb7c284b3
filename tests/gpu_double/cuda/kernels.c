/* Modules and launches. The kernels are the product's own, compiled for the processor. */
#include <string.h>

#include "tests/gpu_double/cuda/internals.h"
#include "tests/support/host_kernels.h"

#define FATBIN_MAGIC 0xba55ed50U

enum { MOST_MODULES = 128, MOST_BLOCK_THREADS = 1024 };

struct CUfunc_st {
    CUmodule module;
    enum kernel kernel;
};

struct CUmod_st {
    CUcontext context; /* NULL once it is unloaded. */
    struct CUfunc_st functions[KERNEL_COUNT];
};

struct launch {
    enum kernel kernel;
    struct kernel_call call;
    void *in, *not_finite;
    CUcontext victim; /* Of a fault. */
};

#define KERNEL_NAME(constant, name) #name,
static const char *const names[] = {KERNELS(KERNEL_NAME)};

static CUresult load(CUmodule *made, const void *image)
{
    static struct CUmod_st modules[MOST_MODULES];
    static size_t count;
    if (memcmp(image, &(uint32_t){FATBIN_MAGIC}, sizeof(uint32_t)) != 0)
        return CUDA_ERROR_INVALID_IMAGE;
    if (count == MOST_MODULES)
        violation("the double has only %d modules", MOST_MODULES);
    CUmodule module = &modules[count++];
    module->context = current_context();
    for (enum kernel kernel = 0; kernel < KERNEL_COUNT; kernel++)
        module->functions[kernel] = (struct CUfunc_st){module, kernel};
    *made = module;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    return IN_CONTEXT(load(module, image));
}

static CUmodule loaded(CUmodule module)
{
    if (module == NULL || module->context != current_context())
        violation("use of a module that is not loaded in the current context");
    return module;
}

static CUresult unload(CUmodule module)
{
    await_whole_device();
    module->context = NULL;
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module)
{
    return IN_CONTEXT(unload(loaded(module)));
}

static CUresult find(CUfunction *function, CUmodule module, const char *name)
{
    for (size_t i = 0; i < KERNEL_COUNT; i++)
        if (strcmp(name, names[i]) == 0) {
            *function = &module->functions[i];
            return CUDA_SUCCESS;
        }
    return CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    return IN_CONTEXT(find(function, loaded(module), name));
}

/* The kernels take a grid of any size, and one thread walks through memory in order. */
static void run(void *argument, const atomic_bool *faulted)
{
    struct launch *launch = argument;
    if (launch->victim != NULL)
        launch->victim->faulted = true;
    launch->call.in = launch->in == NULL ? launch->call.out : launch->in;
    launch->call.not_finite = launch->not_finite;
    if (!*faulted)
        host_kernels_run(launch->kernel, launch->call, 1, 1);
}

static void check_type(enum kernel kernel, enum dtype dtype)
{
    bool known = dtype <= DTYPE_BOOL && dtype != DTYPE_U64;
    if (!known || (kernel == KERNEL_COMBINE && dtype != dtype_wide(dtype)))
        violation("%s cannot work on type %d", names[kernel], (int)dtype);
}

static struct touch elements(const void *address, uint64_t count, size_t size, enum use use,
                             void **bytes)
{
    size_t total = count > SIZE_MAX / size ? SIZE_MAX : count * size;
    return (struct touch){(uintptr_t)address, total, size, use, bytes};
}

static size_t list_touches(struct launch *launch, struct touch touches[3])
{
    struct kernel_call *call = &launch->call;
    if (launch->kernel == KERNEL_FILL) {
        touches[0] = elements(call->out, call->count, sizeof call->word, USE_WRITE, &call->out);
        return 1;
    }
    check_type(launch->kernel, call->dtype);
    bool narrows = launch->kernel == KERNEL_NARROW;
    size_t in_size = dtype_size(narrows ? dtype_wide(call->dtype) : call->dtype);
    size_t out_size = dtype_size(narrows ? call->dtype : dtype_wide(call->dtype));
    size_t count = 0;
    touches[count++] = elements(call->out, call->count, out_size, USE_WRITE, &call->out);
    /* In place is safe only if each thread writes just the bytes that it has read. */
    if (call->in != call->out || in_size != out_size)
        touches[count++] = elements(call->in, call->count, in_size, USE_READ, &launch->in);
    if (!narrows && launch->kernel != KERNEL_COMBINE && dtype_is_float(call->dtype))
        touches[count++] =
            elements(call->not_finite, 1, sizeof *call->not_finite, USE_WRITE, &launch->not_finite);
    return count;
}

static CUresult submit(CUfunction function, const struct kernel_call *call, CUstream stream)
{
    static uint64_t launches;
    struct touch touches[3];
    loaded(function == NULL ? NULL : function->module);
    struct launch *launch = bench_allocate(sizeof *launch);
    *launch = (struct launch){function->kernel, *call};
    if (fires("GPU_FAULT", ++launches))
        launch->victim = current_context();
    counter_add(COUNTER_LAUNCHES, 1);
    size_t count = list_touches(launch, touches);
    return stream_submit(stream, (struct task){names[launch->kernel], touches, count, run, launch});
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra)
{
    bool valid = grid_x > 0 && grid_x <= INT32_MAX && block_x > 0 &&
                 block_x <= MOST_BLOCK_THREADS && shared_bytes <= 48 * 1024 && parameters != NULL &&
                 extra == NULL;
    if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1)
        violation("cuLaunchKernel on a grid with more than the one dimension of the kernels");
    return IN_CONTEXT(valid ? submit(function, parameters[0], stream) : CUDA_ERROR_INVALID_VALUE);
}

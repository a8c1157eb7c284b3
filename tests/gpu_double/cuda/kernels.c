/* Modules and launches. The kernels are the product's own, compiled for the processor. */
#include <stdlib.h>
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

/* One kernel, and where the host has what it points to. */
struct part {
    enum kernel kernel;
    struct kernel_call call;
    void *in, *not_finite, *mark;
    uint64_t first_piece;
};

struct launch {
    CUcontext victim; /* Of a fault. */
    bool is_table;
    void *table;
    uint64_t count, pieces;
    struct part parts[];
};

enum { MOST_TOUCHES = 4 };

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

static struct kernel_item on_host(const struct part *part)
{
    struct kernel_item item = {part->call, part->kernel, part->first_piece};
    item.call.in = part->in == NULL ? part->call.out : part->in;
    item.call.not_finite = part->not_finite;
    item.call.mark = part->mark;
    return item;
}

/* The kernels take a grid of any size, and one thread walks through memory in order. */
static void run(void *argument, const atomic_bool *faulted)
{
    struct launch *launch = argument;
    for (uint64_t i = 0; i < launch->count; i++)
        if (launch->parts[i].kernel == KERNEL_WIDEN &&
            cue("GPU_HOLD", launch->parts[i].call.count) && file_exists("trip"))
            hold();
    if (launch->victim != NULL)
        launch->victim->faulted = true;
    struct kernel_item *items = bench_allocate(launch->count * sizeof *items);
    for (uint64_t i = 0; i < launch->count; i++)
        items[i] = on_host(&launch->parts[i]);
    struct kernel_call table = {.in = items, .count = launch->count, .word = launch->pieces};
    if (!*faulted && launch->is_table)
        host_kernels_run(KERNEL_TABLE, table, 1, 1);
    else if (!*faulted)
        host_kernels_run(items->kernel, items->call, 1, 1);
    free(items);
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

static size_t list_touches(struct part *part, struct touch *touches)
{
    struct kernel_call *call = &part->call;
    bool compares = part->kernel == KERNEL_COMPARE;
    size_t count = 0;
    if (call->mark != NULL || compares)
        touches[count++] = elements(call->mark, 1, sizeof *call->mark,
                                    compares ? USE_WRITE : USE_READ, &part->mark);
    if (part->kernel == KERNEL_FILL) {
        touches[count++] =
            elements(call->out, call->count, sizeof call->word, USE_WRITE, &call->out);
        return count;
    }
    check_type(part->kernel, call->dtype);
    bool widens = part->kernel == KERNEL_WIDEN || part->kernel == KERNEL_ACCUMULATE;
    size_t in_size =
        dtype_size(part->kernel == KERNEL_NARROW ? dtype_wide(call->dtype) : call->dtype);
    size_t out_size = dtype_size(widens ? dtype_wide(call->dtype) : call->dtype);
    touches[count++] =
        elements(call->out, call->count, out_size, compares ? USE_READ : USE_WRITE, &call->out);
    /* In place is safe only if each thread writes just the bytes that it has read. */
    if (call->in != call->out || in_size != out_size)
        touches[count++] = elements(call->in, call->count, in_size, USE_READ, &part->in);
    if (widens && dtype_is_float(call->dtype))
        touches[count++] =
            elements(call->not_finite, 1, sizeof *call->not_finite, USE_ATOMIC, &part->not_finite);
    return count;
}

static CUresult submit(CUfunction function, const struct kernel_call *call, CUstream stream)
{
    static uint64_t launches;
    loaded(function == NULL ? NULL : function->module);
    bool is_table = function->kernel == KERNEL_TABLE;
    uint64_t count = is_table ? call->count : 1;
    const struct kernel_item *items = &(struct kernel_item){*call, function->kernel};
    if (is_table)
        items = last_upload((uintptr_t)call->in, count * sizeof *items);
    struct launch *launch = bench_allocate(sizeof *launch + count * sizeof *launch->parts);
    struct touch *touches = bench_allocate((MOST_TOUCHES * count + 1) * sizeof *touches);
    *launch = (struct launch){.is_table = is_table, .count = count, .pieces = call->word};
    if (fires("GPU_FAULT", ++launches))
        launch->victim = current_context();
    counter_add(COUNTER_LAUNCHES, 1);
    size_t touched = 0;
    if (is_table)
        touches[touched++] =
            elements(call->in, count * sizeof *items / 8, 8, USE_READ, &launch->table);
    for (uint64_t i = 0; i < count; i++) {
        launch->parts[i] =
            (struct part){items[i].kernel, items[i].call, .first_piece = items[i].first_piece};
        touched += list_touches(&launch->parts[i], touches + touched);
    }
    CUresult result = stream_submit(
        stream, (struct task){names[function->kernel], touches, touched, run, launch});
    free(touches);
    return result;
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

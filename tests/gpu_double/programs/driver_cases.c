/* Trials of the driver's double. */
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/gpu_double/programs/misuse.h"

static void read_after_write(bool wrong)
{
    fill(kit.a, 7, kit.one);
    OK(cu.cuEventRecord(kit.event, kit.one));
    if (!wrong)
        OK(cu.cuStreamWaitEvent(kit.two, kit.event, 0));
    EXPECT(download(kit.a, kit.two) == 7);
}

static void write_after_read(bool wrong)
{
    OK(cu.cuMemcpyDtoDAsync(kit.b, kit.a, SIZE, kit.one));
    if (!wrong)
        finish(kit.one);
    fill(kit.a, 7, kit.two);
}

static void early_record(bool wrong)
{
    OK(cu.cuEventRecord(kit.event, kit.one));
    fill(kit.a, 7, kit.one);
    if (!wrong)
        OK(cu.cuEventRecord(kit.event, kit.one));
    while (cu.cuEventQuery(kit.event) == CUDA_ERROR_NOT_READY)
        rest();
    fill(kit.a, 8, kit.two);
}

/* The first kernel has finished by the time of the second, but nothing has promised that. */
static void lucky_timing(bool wrong)
{
    fill(kit.a, 7, kit.one);
    OK(cu.cuMemFree(kit.b));
    fill(kit.a, 8, wrong ? kit.two : kit.one);
}

static void legacy_stream(bool wrong)
{
    CUstream stream = NULL;
    OK(cu.cuStreamCreate(&stream, wrong ? CU_STREAM_NON_BLOCKING : CU_STREAM_DEFAULT));
    fill(kit.a, 7, NULL);
    fill(kit.a, 8, stream);
    EXPECT(download(kit.a, NULL) == 8);
}

static void shared_pinned_bytes(bool wrong)
{
    OK(cu.cuMemcpyHtoDAsync(kit.a, kit.pinned, 64, kit.one));
    OK(cu.cuMemcpyDtoHAsync(kit.pinned + (wrong ? 63 : 64), kit.b, 64, kit.two));
}

static void pageable(bool wrong)
{
    static uint8_t bytes[SIZE];
    if (!wrong)
        OK(cu.cuMemHostRegister(bytes, SIZE, 0));
    OK(cu.cuMemcpyHtoDAsync(kit.a, bytes, SIZE, kit.one));
}

static void read_only(bool wrong)
{
    void *bytes = mmap(NULL, SIZE, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(cu.cuMemHostRegister(bytes, SIZE, 0) == CUDA_ERROR_INVALID_VALUE);
    OK(cu.cuMemHostRegister(bytes, SIZE, CU_MEMHOSTREGISTER_READ_ONLY));
    OK(wrong ? cu.cuMemcpyDtoHAsync(bytes, kit.a, SIZE, kit.one)
             : cu.cuMemcpyHtoDAsync(kit.a, bytes, SIZE, kit.one));
}

static void copy_bounds(bool wrong)
{
    OK(cu.cuMemcpyDtoDAsync(kit.b + 1, kit.a, wrong ? SIZE : SIZE - 1, kit.one));
}

static void kernel_bounds(bool wrong)
{
    struct kernel_call call = {pointer(kit.b), pointer(kit.a), SIZE / 8 + wrong, DTYPE_I8};
    OK(launch("pace_widen", call, kit.one));
}

static void kernel_alignment(bool wrong)
{
    struct kernel_call call = {.out = pointer(kit.a + (wrong ? 4 : 8)), .count = 1};
    OK(launch("pace_fill", call, kit.one));
}

static void kernel_in_place(bool wrong)
{
    struct kernel_call call = {pointer(kit.a), pointer(kit.a), 8, wrong ? DTYPE_F16 : DTYPE_F32, 2};
    OK(launch("pace_narrow", call, kit.one));
}

static void freed_memory(bool wrong)
{
    OK(cu.cuMemFree(wrong ? kit.a : kit.b));
    fill(kit.a, 7, kit.one);
}

static void destroyed_stream(bool wrong)
{
    OK(cu.cuStreamDestroy(wrong ? kit.one : kit.two));
    finish(kit.one);
}

static unsigned type_of(CUdeviceptr address)
{
    CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 99;
    OK(cu.cuPointerGetAttributes(1, &wanted, (void *[]){&type}, address));
    return type;
}

static void memory(bool wrong)
{
    int ends[2];
    CUdeviceptr more = 0;
    (void)wrong;
    OK(pipe(ends));
    EXPECT(write(ends[1], pointer(kit.a), 1) == -1);
    EXPECT(download(kit.a, kit.one) != 0);
    EXPECT(type_of(kit.a + SIZE - 1) == CU_MEMORYTYPE_DEVICE);
    EXPECT(type_of((CUdeviceptr)kit.pinned) == CU_MEMORYTYPE_HOST);
    EXPECT(type_of((CUdeviceptr)ends) == 0);
    EXPECT(cu.cuMemAlloc(&more, setting("GPU_MEMORY", 0) - SIZE) == CUDA_ERROR_OUT_OF_MEMORY);
    OK(cu.cuMemFree(kit.a));
    OK(cu.cuMemAlloc(&more, setting("GPU_MEMORY", 0) - SIZE));
}

static void refusals(bool wrong)
{
    CUfunction function = NULL;
    int status = 0;
    (void)wrong;
    pid_t child = fork();
    if (child == 0)
        _exit(cu.cuInit(0) != CUDA_ERROR_NOT_INITIALIZED);
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    EXPECT(cu.cuModuleGetFunction(&function, kit.module, "pace_nothing") == CUDA_ERROR_NOT_FOUND);
    OK(cu.cuModuleGetFunction(&function, kit.module, "pace_fill"));
    EXPECT(cu.cuLaunchKernel(function, 0, 1, 1, 32, 1, 1, 0, NULL,
                             (void *[]){&(struct kernel_call){0}},
                             NULL) == CUDA_ERROR_INVALID_VALUE);
    EXPECT(cu.cuModuleLoadData(&kit.module, "no image") == CUDA_ERROR_INVALID_IMAGE);
    OK(cu.cuCtxPopCurrent(&kit.context));
    EXPECT(cu.cuMemAlloc(&kit.a, SIZE) == CUDA_ERROR_INVALID_CONTEXT);
}

/* With the cue GPU_FAULT for the second launch. */
static void fault(bool wrong)
{
    (void)wrong;
    fill(kit.a, 7, kit.one);
    finish(kit.one);
    fill(kit.a, 8, kit.one);
    cu.cuEventRecord(kit.event, kit.one);
    EXPECT(cu.cuEventSynchronize(kit.event) == CUDA_ERROR_ILLEGAL_ADDRESS);
    EXPECT(cu.cuMemAlloc(&kit.a, SIZE) == CUDA_ERROR_ILLEGAL_ADDRESS);
}

const struct trial driver_trials[] = {
    {"read_after_write", read_after_write},
    {"write_after_read", write_after_read},
    {"early_record", early_record},
    {"lucky_timing", lucky_timing},
    {"legacy_stream", legacy_stream},
    {"shared_pinned_bytes", shared_pinned_bytes},
    {"pageable", pageable},
    {"read_only", read_only},
    {"copy_bounds", copy_bounds},
    {"kernel_bounds", kernel_bounds},
    {"kernel_alignment", kernel_alignment},
    {"kernel_in_place", kernel_in_place},
    {"freed_memory", freed_memory},
    {"destroyed_stream", destroyed_stream},
    {"memory", memory},
    {"refusals", refusals},
    {"fault", fault},
    {NULL},
};

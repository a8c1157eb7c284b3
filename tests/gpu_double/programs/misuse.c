#include "tests/gpu_double/programs/misuse.h"

#include <string.h>
#include <sys/resource.h>

__asm__(".pushsection .rodata\n"
        ".balign 64\n"
        "misuse_image: .incbin \"" KERNELS_IMAGE "\"\n"
        ".popsection");
extern const uint8_t misuse_image[] __attribute__((visibility("hidden")));

struct driver cu;
struct kit kit;

CUresult launch(const char *kernel, struct kernel_call call, CUstream stream)
{
    CUfunction function = NULL;
    OK(cu.cuModuleGetFunction(&function, kit.module, kernel));
    return cu.cuLaunchKernel(function, 2, 1, 1, 32, 1, 1, 0, stream, (void *[]){&call}, NULL);
}

void fill(CUdeviceptr buffer, uint64_t word, CUstream stream)
{
    struct kernel_call call = {.out = pointer(buffer), .count = SIZE / sizeof word, .word = word};
    OK(launch("pace_fill", call, stream));
}

void finish(CUstream stream)
{
    OK(cu.cuEventRecord(kit.event, stream));
    OK(cu.cuEventSynchronize(kit.event));
}

uint64_t download(CUdeviceptr buffer, CUstream stream)
{
    uint64_t word = 0;
    OK(cu.cuMemcpyDtoHAsync(kit.pinned, buffer, SIZE, stream));
    finish(stream);
    memcpy(&word, kit.pinned, sizeof word);
    return word;
}

static void equip(void)
{
    CUdevice device = 0;
    OK(cu.cuDeviceGet(&device, (int)setting("ORDINAL", (uint64_t)own_rank())));
    OK(cu.cuDevicePrimaryCtxRetain(&kit.context, device));
    OK(cu.cuCtxPushCurrent(kit.context));
    OK(cu.cuModuleLoadData(&kit.module, misuse_image));
    OK(cu.cuStreamCreate(&kit.one, CU_STREAM_NON_BLOCKING));
    OK(cu.cuStreamCreate(&kit.two, CU_STREAM_NON_BLOCKING));
    OK(cu.cuEventCreate(&kit.event, CU_EVENT_DISABLE_TIMING));
    OK(cu.cuMemAlloc(&kit.a, SIZE));
    OK(cu.cuMemAlloc(&kit.b, SIZE));
    OK(cu.cuMemHostAlloc((void **)&kit.pinned, SIZE, 0));
}

static const struct trial *find(const struct trial *trial, const char *name)
{
    while (trial->name != NULL && strcmp(trial->name, name) != 0)
        trial++;
    return trial->name == NULL ? NULL : trial;
}

int main(int argc, char **argv)
{
    struct error error;
    EXPECT(argc == 2);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0});
    if (strcmp(argv[1], "count") == 0) {
        printf("%d\n", device_count(0, &error));
        return 0;
    }
    const struct trial *trial = find(driver_trials, argv[1]);
    trial = trial == NULL ? find(nccl_trials, argv[1]) : trial;
    EXPECT(trial != NULL);
    EXPECT(driver_open(&cu, &error));
    equip();
    trial->run(setting("WRONG", 0) != 0);
    return 0;
}

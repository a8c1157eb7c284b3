#include "tests/support/host_kernels.h"

#include <math.h>

static _Thread_local struct {
    unsigned x;
} blockIdx, blockDim, threadIdx, gridDim;

static void atomicMin(unsigned long long *word, unsigned long long value)
{
    *word = value < *word ? value : *word;
}

#define KERNEL static void
#define HELPER static
#include "gpu/kernels.cu"

void host_kernels_run(enum kernel kernel, struct kernel_call call, unsigned blocks,
                      unsigned threads)
{
#define KERNEL_FUNCTION(constant, name) name,
    static void (*const functions[])(struct kernel_call) = {KERNELS(KERNEL_FUNCTION)};
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++)
            functions[kernel](call);
}

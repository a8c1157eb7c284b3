/* The example's kernels, run one thread after another. */
#include <cuda_runtime_api.h>

static struct {
    int x;
} blockIdx, blockDim, threadIdx;

/* Backwards, so that a kernel that counts on the order of its threads goes wrong. */
#define LAUNCH(kernel, blocks, ...)                                                                \
    ({                                                                                             \
        blockDim.x = BLOCK;                                                                        \
        for (blockIdx.x = (blocks)-1; blockIdx.x >= 0; blockIdx.x--)                               \
            for (threadIdx.x = BLOCK - 1; threadIdx.x >= 0; threadIdx.x--)                         \
                kernel(__VA_ARGS__);                                                               \
        (blocks) > 0 ? cudaSuccess : cudaErrorInvalidConfiguration;                                \
    })

#include "examples/mlp_kernels.cu" /* NOLINT(bugprone-suspicious-include) */

/* The names of the results that the double gives. */
#include "tests/gpu_double/cuda/internals.h"

#define RESULTS(X)                                                                                 \
    X(CUDA_SUCCESS, "no error")                                                                    \
    X(CUDA_ERROR_INVALID_VALUE, "invalid argument")                                                \
    X(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")                                                   \
    X(CUDA_ERROR_NOT_INITIALIZED, "initialization error")                                          \
    X(CUDA_ERROR_NO_DEVICE, "no CUDA-capable device is detected")                                  \
    X(CUDA_ERROR_INVALID_DEVICE, "invalid device ordinal")                                         \
    X(CUDA_ERROR_INVALID_IMAGE, "device kernel image is invalid")                                  \
    X(CUDA_ERROR_INVALID_CONTEXT, "invalid device context")                                        \
    X(CUDA_ERROR_NOT_FOUND, "named symbol not found")                                              \
    X(CUDA_ERROR_NOT_READY, "device not ready")                                                    \
    X(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered")                      \
    X(CUDA_ERROR_CONTEXT_IS_DESTROYED, "context is destroyed")                                     \
    X(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,                                                   \
      "part or all of the requested memory range is already mapped")                               \
    X(CUDA_ERROR_NOT_SUPPORTED, "operation not supported")

static CUresult describe(CUresult result, bool by_name, const char **text)
{
#define DESCRIBE(constant, words)                                                                  \
    case constant:                                                                                 \
        *text = by_name ? #constant : words;                                                       \
        return CUDA_SUCCESS;
    switch (result) {
        RESULTS(DESCRIBE)
    default:
        *text = NULL;
        return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuGetErrorName(CUresult result, const char **text)
{
    return describe(result, true, text);
}

CUresult cuGetErrorString(CUresult result, const char **text)
{
    return describe(result, false, text);
}

/* The CUDA runtime's calls that the example makes, for one GPU whose memory is the heap. */
#include "tests/example_on_host/runtime.h"

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_BLOCKS = 64 };

static struct block {
    void *memory;
    size_t bytes;
} blocks[MAX_BLOCKS];

static struct block *block_at(const void *memory)
{
    for (struct block *block = blocks; block < blocks + MAX_BLOCKS; block++)
        if (block->memory == memory)
            return block;
    return NULL;
}

bool is_on_device(const void *memory, size_t bytes)
{
    for (const struct block *block = blocks; block < blocks + MAX_BLOCKS; block++) {
        uintptr_t offset = (uintptr_t)memory - (uintptr_t)block->memory;
        if (offset < block->bytes && bytes <= block->bytes - offset)
            return true;
    }
    return false;
}

cudaError_t cudaSetDevice(int device)
{
    return device == 0 && getenv("TEST_NO_DEVICE") == NULL ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaMalloc(void **devPtr, size_t size)
{
    struct block *block = block_at(NULL);
    if (block == NULL || (*devPtr = malloc(size)) == NULL)
        return cudaErrorMemoryAllocation;
    /* Whatever is read before it is written is a NaN. */
    *block = (struct block){memset(*devPtr, 0xff, size), size};
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr)
{
    struct block *block = block_at(devPtr);
    if (block == NULL)
        return cudaErrorInvalidValue;
    free(devPtr);
    *block = (struct block){0};
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind)
{
    bool up = kind == cudaMemcpyHostToDevice && is_on_device(dst, count) && !is_on_device(src, 1);
    bool down = kind == cudaMemcpyDeviceToHost && is_on_device(src, count) && !is_on_device(dst, 1);
    if (!up && !down)
        return cudaErrorInvalidValue;
    memcpy(dst, src, count);
    return cudaSuccess;
}

const char *cudaGetErrorString(cudaError_t error)
{
    if (error == cudaErrorInvalidDevice)
        return "invalid device ordinal";
    return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

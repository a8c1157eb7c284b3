/* driver.h: NVIDIA's driver, which is loaded at run time so that one build serves every machine. */
#ifndef PACE_DRIVER_H
#define PACE_DRIVER_H

#include <cuda.h>

#include "common/util/error.h"

#define DRIVER_CALLS(X)                                                                            \
    X(cuInit)                                                                                      \
    X(cuDriverGetVersion)                                                                          \
    X(cuGetErrorName)                                                                              \
    X(cuGetErrorString)                                                                            \
    X(cuDeviceGetCount)                                                                            \
    X(cuDeviceGet)                                                                                 \
    X(cuDevicePrimaryCtxRetain)                                                                    \
    X(cuDevicePrimaryCtxRelease)                                                                   \
    X(cuCtxPushCurrent)                                                                            \
    X(cuCtxPopCurrent)                                                                             \
    X(cuModuleLoadData)                                                                            \
    X(cuModuleUnload)                                                                              \
    X(cuModuleGetFunction)                                                                         \
    X(cuLaunchKernel)                                                                              \
    X(cuMemAlloc)                                                                                  \
    X(cuMemFree)                                                                                   \
    X(cuMemHostAlloc)                                                                              \
    X(cuMemFreeHost)                                                                               \
    X(cuMemHostRegister)                                                                           \
    X(cuMemHostUnregister)                                                                         \
    X(cuMemcpyHtoDAsync)                                                                           \
    X(cuMemcpyDtoHAsync)                                                                           \
    X(cuMemcpyDtoDAsync)                                                                           \
    X(cuPointerGetAttributes)                                                                      \
    X(cuStreamCreate)                                                                              \
    X(cuStreamDestroy)                                                                             \
    X(cuStreamWaitEvent)                                                                           \
    X(cuEventCreate)                                                                               \
    X(cuEventDestroy)                                                                              \
    X(cuEventRecord)                                                                               \
    X(cuEventQuery)                                                                                \
    X(cuEventSynchronize)

#define LOADED_CALL(name) __typeof__(name) *name;

struct driver {
    DRIVER_CALLS(LOADED_CALL)
};

/* Loads and starts it. A failure names what is missing. The library is never unloaded. */
bool driver_open(struct driver *driver, struct error *error);

/* The number of visible GPUs, if that includes GPU `ordinal`. Otherwise 0. */
int driver_count(const struct driver *driver, int ordinal, struct error *error);

/* As in "out of memory (CUDA_ERROR_OUT_OF_MEMORY)". */
struct strbuf driver_describe(const struct driver *driver, CUresult result);

/* For tables such as the above. The header renames some calls, which is why it takes two macros. */
#define QUOTED(name) #name
#define FIND_CALL(table, library, name)                                                            \
    ((*(void **)&(table)->name = dlsym(library, QUOTED(name))) != NULL)

#endif

/* tasks.h: work on a stream, and the calls with which the double of NCCL puts its own there. */
#ifndef DOUBLE_TASKS_H
#define DOUBLE_TASKS_H

#include <stdatomic.h>

#include "tests/gpu_double/bench.h"

enum use { USE_READ, USE_WRITE, USE_ATOMIC };

/* Memory that a task uses. */
struct touch {
    uintptr_t address;
    size_t size, alignment;
    enum use use;
    void **bytes; /* Is told where the host has these bytes. */
    bool pinned;  /* As opposed to device memory. */
};

struct task {
    const char *name;
    const struct touch *touches;
    size_t touch_count;
    /* On the stream's thread. It should do nothing once the GPU has faulted. */
    void (*run)(void *argument, const atomic_bool *faulted);
    void *argument; /* The stream frees it afterwards. */
};

#pragma GCC visibility push(default)
#include <cuda.h>

/* The current context, and its GPU's number regardless of CUDA_VISIBLE_DEVICES. */
CUresult double_current_gpu(CUcontext *context, int *gpu);

/* Nothing else may go on the stream until double_end_launch(). Resolves a NULL stream. */
CUresult double_begin_launch(CUcontext context, CUstream *stream, struct task task);
void double_end_launch(CUstream stream);
#pragma GCC visibility pop

#endif

/* misuse.h: `test-gpu-misuse CASE` uses the double rightly, or with TEST_WRONG=1 almost so. */
#ifndef DOUBLE_MISUSE_H
#define DOUBLE_MISUSE_H

#include "gpu/communicator.h"
#include "tests/gpu_double/programs/ranks.h"

#define OK(call) EXPECT((call) == 0)

/* Of each buffer. */
enum { SIZE = 4096 };

struct trial {
    const char *name;
    void (*run)(bool wrong);
};

/* Each ends with a trial that has no name. */
extern const struct trial driver_trials[], nccl_trials[];

/* What each trial starts with, on the GPU TEST_ORDINAL, whose context is current. */
extern struct driver cu;
extern struct kit {
    CUcontext context;
    CUmodule module;
    CUstream one, two; /* Non-blocking. */
    CUevent event;
    CUdeviceptr a, b;
    uint8_t *pinned;
} kit;

static inline void *pointer(CUdeviceptr address)
{
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}

CUresult launch(const char *kernel, struct kernel_call call, CUstream stream);
void fill(CUdeviceptr buffer, uint64_t word, CUstream stream);
void finish(CUstream stream);

/* Into kit.pinned. Returns the first word. */
uint64_t download(CUdeviceptr buffer, CUstream stream);

#endif

/* Asynchronous copies. They use the host's memory when they run, not when they are asked for. */
#include <string.h>

#include "tests/gpu_double/cuda/internals.h"

enum direction { UP, DOWN, WITHIN };

struct copy {
    enum direction direction;
    size_t size;
    void *out, *in;
};

static void run(void *argument, const atomic_bool *faulted)
{
    const struct copy *copy = argument;
    if (*faulted || copy->size == 0)
        return;
    memcpy(copy->out, copy->in, copy->size);
    if (copy->direction != WITHIN)
        counter_add(copy->direction == UP ? COUNTER_BYTES_UP : COUNTER_BYTES_DOWN, copy->size);
}

static CUresult submit(enum direction direction, uintptr_t out, uintptr_t in, size_t size,
                       CUstream stream)
{
    static const char *const names[] = {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync",
                                        "cuMemcpyDtoDAsync"};
    struct copy *copy = bench_allocate(sizeof *copy);
    *copy = (struct copy){direction, size};
    struct touch touches[] = {{in, size, 1, USE_READ, &copy->in, .pinned = direction == UP},
                              {out, size, 1, USE_WRITE, &copy->out, .pinned = direction == DOWN}};
    return stream_submit(stream,
                         (struct task){names[direction], touches, COUNT_OF(touches), run, copy});
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr out, const void *in, size_t size, CUstream stream)
{
    return IN_CONTEXT(submit(UP, out, (uintptr_t)in, size, stream));
}

CUresult cuMemcpyDtoHAsync(void *out, CUdeviceptr in, size_t size, CUstream stream)
{
    return IN_CONTEXT(submit(DOWN, (uintptr_t)out, in, size, stream));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr out, CUdeviceptr in, size_t size, CUstream stream)
{
    return IN_CONTEXT(submit(WITHIN, out, in, size, stream));
}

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

static struct {
    uintptr_t out, in;
    size_t size;
} uploaded;

static void note_upload(uintptr_t out, uintptr_t in, size_t size)
{
    uploaded.out = out;
    uploaded.in = in;
    uploaded.size = size;
}

const void *last_upload(uintptr_t address, size_t size)
{
    if (address != uploaded.out || size != uploaded.size)
        violation("the double needs a table to be uploaded in one piece, just before its launch");
    const struct region *region = region_at(uploaded.in);
    return region->bytes + (uploaded.in - region->address);
}

static CUresult submit(enum direction direction, uintptr_t out, uintptr_t in, size_t size,
                       CUstream stream)
{
    static const char *const names[] = {"cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync",
                                        "cuMemcpyDtoDAsync"};
    struct copy *copy = bench_allocate(sizeof *copy);
    *copy = (struct copy){direction, size};
    counter_add(COUNTER_COPIES, 1);
    if (direction == UP)
        note_upload(out, in, size);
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

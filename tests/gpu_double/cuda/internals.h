/* internals.h: what the files of the driver's double share. One lock guards all of it. */
#ifndef DOUBLE_CUDA_INTERNALS_H
#define DOUBLE_CUDA_INTERNALS_H

#include <pthread.h>

#include "tests/gpu_double/tasks.h"

/* Over the life of a process. */
enum { MOST_STREAMS = 128 };

/* For each stream, how many of its tasks are sure to have finished before some point. */
struct clock {
    uint32_t ticks[MOST_STREAMS];
};

struct CUctx_st {
    int ordinal, gpu;
    unsigned retained;
    atomic_bool faulted;
    CUstream legacy;
};

/* contexts.c */
extern pthread_mutex_t driver_lock;
CUcontext current_context(void);
CUresult driver_status(void);
CUresult context_status(CUcontext context);
CUresult unlocking(CUresult result);

/* The body of a call: `action` under the lock, unless `status` is a failure. */
#define LOCKED(status, action)                                                                     \
    (pthread_mutex_lock(&driver_lock), unlocking((status) != CUDA_SUCCESS ? (status) : (action)))
#define IN_CONTEXT(action) LOCKED(context_status(current_context()), action)

/* streams.c */

/* The stream of the current context to which something is about to be added. */
CUstream stream_for(CUstream handle, const char *call);

/* What the next thing on the stream comes after. */
struct clock *stream_horizon(CUstream stream);
CUresult stream_submit(CUstream handle, struct task task);

void clock_merge(struct clock *clock, const struct clock *other);
bool clock_has_passed(const struct clock *clock);
void clock_await(const struct clock *clock);

/* What the host has been told is finished. Its threads count as one. */
extern struct clock host_clock;

/* It tells the host nothing, since the calls that wait like this do not promise to. */
void await_whole_device(void);

/* memory.c */
enum region_kind { REGION_DEVICE, REGION_HOST_ALLOCATED, REGION_REGISTERED };

struct region {
    enum region_kind kind;
    CUcontext context;
    uintptr_t address;
    size_t size;
    uint8_t *bytes;
    bool read_only;
    struct access *accesses;
    struct region *prev, *next;
};

struct region *region_at(uintptr_t address);
void regions_drop(CUcontext context);

/* copies.c */

/* The bytes of the latest upload, which must have gone there. A launch needs them before it runs.
 */
const void *last_upload(uintptr_t address, size_t size);

/* accesses.c */

/* Checks and notes the touches of a task that is the last of `stream` in `clock`. */
void accesses_admit(const struct task *task, CUcontext context, size_t stream,
                    const struct clock *clock);
void accesses_forget(struct region *region);

#endif

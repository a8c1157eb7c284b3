/* Streams. Each has a thread, which runs a task once everything in the task's clock has finished.
 */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

#include "tests/gpu_double/cuda/internals.h"

enum { LONGEST_DELAY_US = 200 };

struct queued {
    struct task task;
    struct clock after;
    struct queued *prev, *next;
};

struct CUstream_st {
    CUcontext context;
    bool blocking, destroyed, launching, has_thread;
    struct clock clock;
    uint32_t finished;
    struct queued *queue;
    pthread_cond_t has_work;
};

struct clock host_clock;

static struct CUstream_st streams[MOST_STREAMS];
static size_t stream_count;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;

void clock_merge(struct clock *clock, const struct clock *other)
{
    for (size_t i = 0; i < stream_count; i++)
        if (other->ticks[i] > clock->ticks[i])
            clock->ticks[i] = other->ticks[i];
}

bool clock_has_passed(const struct clock *clock)
{
    for (size_t i = 0; i < stream_count; i++)
        if (streams[i].finished < clock->ticks[i])
            return false;
    return true;
}

void clock_await(const struct clock *clock)
{
    while (!clock_has_passed(clock))
        pthread_cond_wait(&progress, &driver_lock);
}

void await_whole_device(void)
{
    struct clock all = {0};
    for (size_t i = 0; i < stream_count; i++)
        clock_merge(&all, &streams[i].clock);
    clock_await(&all);
}

static void run_first(CUstream stream, bool late)
{
    struct queued *first = stream->queue;
    clock_await(&first->after);
    pthread_mutex_unlock(&driver_lock);
    if (late)
        usleep(random_below(LONGEST_DELAY_US));
    first->task.run(first->task.argument, &stream->context->faulted);
    pthread_mutex_lock(&driver_lock);
    DL_DELETE(stream->queue, first);
    free(first->task.argument);
    free(first);
    stream->finished++;
    pthread_cond_broadcast(&progress);
}

static void *serve(void *argument)
{
    CUstream stream = argument;
    pthread_mutex_lock(&driver_lock);
    for (bool rested = true; stream->queue != NULL || !stream->destroyed;) {
        bool idle = stream->queue == NULL;
        if (idle)
            pthread_cond_wait(&stream->has_work, &driver_lock);
        else
            run_first(stream, rested || random_below(16) == 0);
        rested = idle;
    }
    pthread_mutex_unlock(&driver_lock);
    return NULL;
}

static void start_thread(CUstream stream)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, stream) != 0)
        violation("cannot start a stream's thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
    stream->has_thread = true;
}

static CUstream new_stream(CUcontext context, bool blocking)
{
    if (stream_count == MOST_STREAMS)
        violation("the double has only %d streams", MOST_STREAMS);
    CUstream stream = &streams[stream_count++];
    stream->context = context;
    stream->blocking = blocking;
    pthread_cond_init(&stream->has_work, NULL);
    return stream;
}

static CUstream resolve(CUcontext context, CUstream handle, const char *call)
{
    if (handle == NULL || handle == CU_STREAM_LEGACY) {
        if (context->legacy == NULL)
            context->legacy = new_stream(context, true);
        handle = context->legacy;
    }
    size_t index = 0;
    while (index < stream_count && handle != &streams[index])
        index++;
    if (index == stream_count || handle->destroyed)
        violation("%s on a stream that does not exist", call);
    if (handle->context != context)
        violation("%s on a stream of another context", call);
    if (handle->launching)
        violation("%s on a stream before NCCL's launch there has finished", call);
    return handle;
}

CUstream stream_for(CUstream handle, const char *call)
{
    return resolve(current_context(), handle, call);
}

struct clock *stream_horizon(CUstream stream)
{
    CUstream legacy = stream->context->legacy;
    clock_merge(&stream->clock, &host_clock);
    if (stream->blocking && legacy != NULL)
        clock_merge(&stream->clock, &legacy->clock);
    for (size_t i = 0; stream == legacy && i < stream_count; i++)
        if (streams[i].blocking && streams[i].context == stream->context)
            clock_merge(&stream->clock, &streams[i].clock);
    return &stream->clock;
}

static CUresult enqueue(CUstream stream, struct task task)
{
    size_t index = (size_t)(stream - streams);
    struct queued *queued = bench_allocate(sizeof *queued);
    *queued = (struct queued){task, *stream_horizon(stream)};
    stream->clock.ticks[index]++;
    accesses_admit(&task, stream->context, index, &stream->clock);
    DL_APPEND(stream->queue, queued);
    if (!stream->has_thread)
        start_thread(stream);
    pthread_cond_signal(&stream->has_work);
    return CUDA_SUCCESS;
}

CUresult stream_submit(CUstream handle, struct task task)
{
    return enqueue(stream_for(handle, task.name), task);
}

static CUresult begin_launch(CUcontext context, CUstream *stream, struct task task)
{
    if (*stream == NULL && current_context() != context)
        violation("%s on the NULL stream of another context", task.name);
    *stream = resolve(context, *stream, task.name);
    (*stream)->launching = true;
    return enqueue(*stream, task);
}

CUresult double_begin_launch(CUcontext context, CUstream *stream, struct task task)
{
    return LOCKED(context_status(context), begin_launch(context, stream, task));
}

void double_end_launch(CUstream stream)
{
    pthread_mutex_lock(&driver_lock);
    stream->launching = false;
    pthread_mutex_unlock(&driver_lock);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags)
{
    bool blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
    return IN_CONTEXT((*stream = new_stream(current_context(), blocking), CUDA_SUCCESS));
}

/* What is on it still runs. */
static CUresult destroy(CUstream stream)
{
    if (stream == stream->context->legacy)
        violation("cuStreamDestroy of the NULL stream");
    stream->destroyed = true;
    pthread_cond_signal(&stream->has_work);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream)
{
    return IN_CONTEXT(destroy(stream_for(stream, "cuStreamDestroy")));
}

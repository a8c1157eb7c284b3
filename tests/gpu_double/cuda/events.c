/* Events, each of which is the clock of a stream at the time of its last record. */
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "tests/gpu_double/cuda/internals.h"

struct CUevent_st {
    CUcontext context;
    struct clock clock;
    CUevent prev, next;
};

static CUevent events;

static CUevent existing(CUevent handle)
{
    CUevent event;
    DL_FOREACH (events, event)
        if (event == handle)
            return event;
    violation("use of an event that does not exist");
}

static CUresult create(CUevent *made)
{
    CUevent event = bench_allocate(sizeof *event);
    event->context = current_context();
    DL_APPEND(events, event);
    *made = event;
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags)
{
    (void)flags;
    return IN_CONTEXT(create(event));
}

static CUresult destroy(CUevent event)
{
    DL_DELETE(events, event);
    free(event);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event)
{
    return IN_CONTEXT(destroy(existing(event)));
}

static CUresult record(CUevent event, CUstream stream)
{
    if (event->context != current_context())
        violation("cuEventRecord of an event of another context");
    event->clock = *stream_horizon(stream_for(stream, "cuEventRecord"));
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
    return IN_CONTEXT(record(existing(event), stream));
}

static CUresult hold_back(CUstream stream, CUevent event, unsigned flags)
{
    if (flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    clock_merge(stream_horizon(stream_for(stream, "cuStreamWaitEvent")), &event->clock);
    return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags)
{
    return IN_CONTEXT(hold_back(stream, existing(event), flags));
}

static CUresult observe(CUevent event, bool waits)
{
    /* Another thread may record or destroy the event while this one waits. */
    struct CUevent_st seen = *event;
    struct clock known = host_clock;
    clock_merge(&known, &seen.clock);
    counter_add(COUNTER_WAITS, waits && memcmp(&known, &host_clock, sizeof known) != 0);
    if (waits)
        clock_await(&seen.clock);
    if (!clock_has_passed(&seen.clock))
        return CUDA_ERROR_NOT_READY;
    clock_merge(&host_clock, &seen.clock);
    return context_status(seen.context);
}

CUresult cuEventQuery(CUevent event)
{
    return IN_CONTEXT(observe(existing(event), false));
}

CUresult cuEventSynchronize(CUevent event)
{
    return IN_CONTEXT(observe(existing(event), true));
}

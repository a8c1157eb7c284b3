/* The public calls that put and get objects. */
#include "worker/api/job.h"

static pace_status check(pace_job *job)
{
    pace_status status = job_start(job);
    if (status != PACE_OK)
        return status;
    if (job->spec.async)
        return JOB_FAIL(job, PACE_INVALID, "objects need sync mode; leave out --mode async");
    return PACE_OK;
}

/* PACE_END if the broker has no such object. */
static pace_status await_answer(pace_job *job)
{
    enum loop_action next_action;
    pace_status status = job_drive(job, loop_next_object, &next_action);
    return status == PACE_OK && job->loop.objects.answer->object.id.node == 0 ? PACE_END : status;
}

pace_status pace_object_put(pace_job *job, uint64_t series, const void *data, size_t size,
                            uint64_t *id)
{
    pace_status status = check(job);
    if (status != PACE_OK)
        return status;
    if (data == NULL || size == 0 || id == NULL)
        return JOB_FAIL(job, PACE_INVALID, "an object or its id is NULL or empty");
    id[0] = id[1] = 0;
    if (job->broker_client.channel == NULL ||
        (!job->loop.objects.asked && !loop_put_object(&job->loop, series, data, size)))
        return PACE_END;
    if ((status = await_answer(job)) != PACE_OK)
        return status;
    id[0] = job->loop.objects.answer->object.id.node;
    id[1] = job->loop.objects.answer->object.id.number;
    return PACE_OK;
}

pace_status pace_object_get(pace_job *job, const uint64_t *id, const void **data, size_t *size)
{
    pace_status status = check(job);
    if (status != PACE_OK)
        return status;
    if (id == NULL || data == NULL || size == NULL)
        return JOB_FAIL(job, PACE_INVALID, "a pointer for an object is NULL");
    *data = NULL;
    *size = 0;
    if (job->broker_client.channel == NULL)
        return PACE_END;
    if (!job->loop.objects.asked)
        loop_get_object(&job->loop, (struct object_id){id[0], id[1]});
    if ((status = await_answer(job)) != PACE_OK)
        return status;
    struct span bytes = job->loop.objects.answer->data;
    if (bytes.buffer == NULL)
        return PACE_END;
    *data = span_bytes(bytes);
    *size = bytes.size;
    return PACE_OK;
}

/* The public calls that put a job on a GPU. */
#include <stdlib.h>

#include "common/util/text.h"
#include "worker/api/job.h"

int pace_gpu(void)
{
    const char *text = getenv(ENV_GPU);
    return text_is_set(text) ? (int)strtol(text, NULL, 10) : -1;
}

pace_status pace_job_set_gpu(pace_job *job, int gpu)
{
    pace_status status = job_check(job);
    if (status != PACE_OK || (job->device != NULL && job->device->ordinal == gpu))
        return status;
    int given = job->device != NULL ? job->device->ordinal : pace_gpu();
    if (given >= 0 && given != gpu)
        return JOB_FAIL(job, PACE_INVALID,
                        "the job is on GPU %d, and cannot move to %d; use the one from pace_gpu()",
                        given, gpu);
    if (job->started || gpu < 0)
        return JOB_FAIL(job, PACE_INVALID, "choose a GPU from 0 up, before the first step");
    job->state.device = job->device = device_open(gpu, &job->error);
    return job->device == NULL ? job_settle(job, PACE_GPU_FAILED) : PACE_OK;
}

pace_status job_open_gpu(pace_job *job)
{
    pace_status status = job_check(job);
    if (status != PACE_OK || job->device != NULL || job->started || pace_gpu() < 0)
        return status;
    return pace_job_set_gpu(job, pace_gpu());
}

pace_status pace_job_set_stream(pace_job *job, void *stream)
{
    if (job_open_gpu(job) == PACE_OK && job->device != NULL)
        device_set_stream(job->device, stream);
    return job_check(job);
}

/* The broker kills a worker that hangs in the abort, but only if it has been told of the abort. A
 * standalone program has no NCCL communicator. */
void job_quit_nccl_comm(pace_job *job)
{
    struct error ignored;
    if (job->broker_client.channel == NULL || job->loop.nccl_comm.number == 0)
        return;
    loop_announce_abort(&job->loop);
    broker_client_send(&job->broker_client, &job->loop.outbox, true, &ignored);
    loop_abort(&job->loop);
    broker_client_send(&job->broker_client, &job->loop.outbox, true, &ignored);
}

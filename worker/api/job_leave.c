/* The public calls that stop the job, or take a worker out of its loop. */
#include "worker/api/job.h"
#include "worker/api/sigterm.h"

static pace_status stop(pace_job *job, bool final)
{
    pace_status status = job_start(job);
    if (status != PACE_OK)
        return status;
    loop_stop(&job->loop, final);
    return job_send(job, true);
}

pace_status pace_job_stop(pace_job *job)
{
    return stop(job, true);
}

pace_status pace_job_pause(pace_job *job)
{
    return stop(job, false);
}

pace_status pace_job_leave(pace_job *job, bool applied)
{
    pace_status status = job_check(job);
    if (status != PACE_OK || !job->started || job->loop.end != NULL)
        return status;
    if ((status = job_merge_to_leave(job, applied)) != PACE_OK)
        return status;
    job->in_batch = false;
    job->asked = PACE_OK;
    if (job->options.manual_state)
        sigterm_release(job);
    job_quit_nccl_comm(job);
    loop_leave(&job->loop, applied);
    status = job->options.manual_state ? job_send(job, true) : pace_job_secure(job);
    /* The program does not expect to repeat this call. */
    while (status == PACE_AGAIN)
        status = pace_job_secure(job);
    return status;
}

pace_status pace_job_withhold(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK)
        job->loop.withholds = true;
    return status;
}

pace_status pace_job_secure(pace_job *job)
{
    enum loop_action next_action;
    pace_status status = job_check(job);
    if (status != PACE_OK || !job->started || job->loop.end != NULL)
        return status;
    if (!job->loop.away)
        return JOB_FAIL(job, PACE_INVALID,
                        "the worker is in the loop; call pace_job_leave() first");
    if (job->loop.securing == 0 && job->broker_client.channel != NULL)
        loop_secure(&job->loop);
    status = job_drive(job, loop_next_securing, &next_action);
    if (status == PACE_OK)
        status = job_send(job, true);
    if (status <= PACE_OK)
        sigterm_release(job);
    return status;
}

pace_status pace_job_depart(pace_job *job)
{
    enum loop_action next_action;
    pace_status status = job_check(job);
    if (status != PACE_OK || !job->started || job->loop.end != NULL)
        return status;
    if (!job->loop.departing) {
        if ((status = job_merge_to_leave(job, false)) != PACE_OK)
            return status;
        job->in_batch = false;
        job->asked = PACE_OK;
        job->retiring = true;
        job_quit_nccl_comm(job);
        loop_depart(&job->loop);
    }
    status = job_drive(job, loop_next_departing, &next_action);
    if (status <= PACE_OK)
        sigterm_release(job);
    return status;
}

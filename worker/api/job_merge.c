/* The public calls of local steps. */
#include "worker/api/job.h"

uint32_t pace_job_local_steps(const pace_job *job)
{
    return job == NULL ? 0 : job->spec.local_steps;
}

pace_status job_check_local(pace_job *job)
{
    EACH (segment, &job->spec, segments)
        if (segment_is_gradient(segment) && !segment->bound)
            return JOB_FAIL(job, PACE_INVALID,
                            "local steps merge the weights, but the program has not said where %s "
                            "is; call pace_parameter_set(), or leave out --local-steps",
                            segment->name);
    return PACE_OK;
}

pace_status pace_merge(pace_job *job)
{
    enum loop_action next_action;
    pace_status status = job_check(job);
    if (status != PACE_OK || !job->started || job->spec.local_steps == 0)
        return status;
    if (job->loop.phase == PHASE_INNER || job->loop.map.open)
        return JOB_FAIL(job, PACE_INVALID, "a merge cannot begin inside the inner loop or a map");
    /* A worker that has left is not asked for its steps, so it would wait in vain. */
    if (job->loop.away)
        return PACE_OK;
    status = job_drive(job, loop_next_merging, &next_action);
    return status == PACE_OK ? job_send(job, true) : status;
}

pace_status pace_job_note_edit(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK)
        job->loop.local.edited_in = job->loop.local.step + 1;
    return status;
}

pace_status job_merge_to_leave(pace_job *job, bool applied)
{
    struct loop *loop = &job->loop;
    if (job->spec.local_steps == 0 || loop->away || loop->withholds)
        return PACE_OK;
    if (!loop->local.has_stepped_out) {
        job->in_batch = false;
        job->asked = PACE_OK;
        job_quit_nccl_comm(job);
        loop_close_map(loop);
        loop_step_out(loop, applied);
    }
    pace_status status = pace_merge(job);
    /* The program does not expect to repeat the call. */
    while (status == PACE_AGAIN && !job->options.manual_state)
        status = pace_merge(job);
    return status;
}

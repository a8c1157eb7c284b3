/* The public calls for a worker's own stream. */
#include "worker/api/job.h"
#include "worker/loop/positions.h"

static pace_status start_stream(pace_job *job, bool lacks_pointer)
{
    pace_status status = job_start(job);
    if (status == PACE_OK && !job->spec.stream)
        return JOB_FAIL(job, PACE_INVALID, "this call is only for a job with options.stream");
    if (status == PACE_OK && lacks_pointer)
        return JOB_FAIL(job, PACE_INVALID, "a mark or a reason is NULL");
    return status;
}

uint64_t pace_job_position(pace_job *job)
{
    if (job_check(job) != PACE_OK)
        return 0;
    job->loop.progress.seeks = true;
    return positions_own(&job->loop);
}

pace_status job_check_position(pace_job *job)
{
    if (!positions_are_missed(&job->loop))
        return PACE_OK;
    error_set(&job->error,
              "its rank has trained for %" PRIu64 " steps, and its loop would train on those "
              "batches again. To go on where it was, pass the loader through "
              "DataParallel.batches(), or in C ask pace_job_position(); then start a new job with "
              "another --dir",
              positions_own(&job->loop));
    return job_refuse(job);
}

pace_status pace_job_run_dry(pace_job *job)
{
    pace_status status = start_stream(job, false);
    if (status != PACE_OK)
        return status;
    if (job->loop.phase == PHASE_INNER && job->in_batch)
        return JOB_FAIL(job, PACE_INVALID, "a stream cannot run dry while a batch is open");
    bool takes_back = loop_run_dry(&job->loop);
    status = job_send(job, true);
    return status == PACE_OK && takes_back ? PACE_AGAIN : status;
}

size_t pace_job_mark_size(const pace_job *job)
{
    return job == NULL || !job->spec.stream ? 0 : positions_mark_size(&job->spec);
}

pace_status pace_job_set_mark(pace_job *job, const void *mark)
{
    pace_status status = start_stream(job, mark == NULL);
    if (status == PACE_OK)
        positions_set_mark(&job->loop, mark);
    return status;
}

pace_status pace_job_read_mark(pace_job *job, uint32_t rank, void *mark)
{
    pace_status status = start_stream(job, mark == NULL);
    if (status != PACE_OK)
        return status;
    if (rank >= job->spec.ranks)
        return JOB_FAIL(job, PACE_INVALID, "there is no rank %u; the job has %u", rank,
                        job->spec.ranks);
    positions_read_mark(&job->loop, rank, mark);
    return PACE_OK;
}

pace_status pace_job_refuse(pace_job *job, const char *reason)
{
    pace_status status = start_stream(job, reason == NULL);
    if (status != PACE_OK)
        return status;
    error_set(&job->error, "%s", reason);
    return job_refuse(job);
}

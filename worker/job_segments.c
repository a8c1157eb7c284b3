/* The public calls that add to segments and read their results. */
#include <math.h>

#include "worker/job.h"

static pace_status check_in_batch(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK && !job->in_batch)
        return JOB_FAIL(job, PACE_INVALID, "no batch is open; add gradients inside the inner loop");
    return status;
}

static pace_status check_result(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK && job->loop.phase != PHASE_APPLY)
        return JOB_FAIL(job, PACE_INVALID, "there is no result; read it after the inner loop");
    return status;
}

pace_status pace_backward(pace_job *job, double loss, double weight)
{
    pace_status status = check_in_batch(job);
    if (status != PACE_OK)
        return status;
    struct accumulator *accumulator = &job->loop.accumulator;
    if (!isfinite(weight) || weight < 0)
        return JOB_FAIL(job, PACE_INVALID, "a batch's weight is %g; it must be 0 or more", weight);
    if (accumulator->weighed && weight != accumulator->weight)
        return JOB_FAIL(job, PACE_INVALID, "a batch was given the weights %g and %g; give it one",
                        accumulator->weight, weight);
    accumulator_weigh(accumulator, loss, weight);
    return PACE_OK;
}

enum storage { DENSE, SPARSE, EITHER };

static pace_status check_segment(pace_job *job, uint32_t segment, enum storage storage,
                                 bool lacks_data)
{
    if (segment >= job->spec.segments_count)
        return JOB_FAIL(job, PACE_INVALID, "there is no segment %u; the job has %u", segment,
                        job->spec.segments_count);
    const struct segment *about = &job->spec.segments[segment];
    bool sparse = about->role == ROLE_SPARSE_GRADIENT;
    if (storage != EITHER && sparse != (storage == SPARSE))
        return JOB_FAIL(job, PACE_INVALID, "segment %s is %s; use the calls %s _rows", about->name,
                        sparse ? "sparse" : "dense", sparse ? "with" : "without");
    if (lacks_data && segment_elements(about) > 0)
        return JOB_FAIL(job, PACE_INVALID, "a pointer for segment %s is NULL", about->name);
    return PACE_OK;
}

static pace_status check_addition(pace_job *job, uint32_t segment, enum storage storage,
                                  bool lacks_data)
{
    pace_status status = check_in_batch(job);
    if (status == PACE_OK && !job->loop.accumulator.weighed)
        return JOB_FAIL(job, PACE_INVALID, "the batch has no weight; call pace_backward() first");
    return status == PACE_OK ? check_segment(job, segment, storage, lacks_data) : status;
}

pace_status pace_add(pace_job *job, uint32_t segment, const void *data)
{
    pace_status status = check_addition(job, segment, DENSE, data == NULL);
    if (status == PACE_OK)
        accumulator_add(&job->loop.accumulator, segment, data);
    return status;
}

pace_status pace_add_rows(pace_job *job, uint32_t segment, size_t count, const uint64_t *rows,
                          const void *data)
{
    pace_status status =
        check_addition(job, segment, SPARSE, count > 0 && (rows == NULL || data == NULL));
    if (status != PACE_OK)
        return status;
    const struct segment *about = &job->spec.segments[segment];
    for (size_t i = 0; rows != NULL && i < count; i++)
        if (rows[i] >= about->shape[0])
            return JOB_FAIL(job, PACE_INVALID,
                            "segment %s has %" PRIu64 " rows, so no row %" PRIu64, about->name,
                            about->shape[0], rows[i]);
    if (!accumulator_add_rows(&job->loop.accumulator, segment, count, rows, data))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding rows to %s", about->name);
    return PACE_OK;
}

pace_status pace_step_result(pace_job *job, pace_result *result)
{
    pace_status status = check_result(job);
    if (status != PACE_OK)
        return status;
    const struct loop *loop = &job->loop;
    bool discarded = loop_step_is_discarded(loop);
    pace_result out = {.loss = discarded ? NAN : loop->progress.loss,
                       .weight = totals_tally(&loop->layout, loop->totals, TALLY_WEIGHT),
                       .discarded = discarded,
                       .counted = loop->counted};
    return job_give_struct(job, &out, sizeof out, result);
}

pace_status pace_read(pace_job *job, uint32_t segment, void *data, bool *touched)
{
    pace_status status = check_result(job);
    if (status == PACE_OK)
        status = check_segment(job, segment, EITHER, data == NULL);
    bool was_touched =
        status == PACE_OK && totals_read(&job->loop.layout, job->loop.totals, segment, data);
    if (touched != NULL)
        *touched = was_touched;
    return status;
}

pace_status pace_read_rows(pace_job *job, uint32_t segment, size_t capacity, uint64_t *rows,
                           void *data, size_t *count)
{
    pace_status status = check_result(job);
    if (status == PACE_OK)
        status = check_segment(job, segment, SPARSE,
                               count == NULL || (capacity > 0 && (rows == NULL || data == NULL)));
    if (count != NULL)
        *count = status != PACE_OK ? 0
                                   : totals_read_rows(&job->loop.layout, job->loop.totals, segment,
                                                      capacity, rows, data);
    return status;
}

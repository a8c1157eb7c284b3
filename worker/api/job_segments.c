/* The public calls that add to segments and read their results. */
#include <math.h>
#include <stdlib.h>

#include "worker/api/job.h"
#include "worker/loop/local.h"
#include "worker/loop/sharded.h"

pace_status job_check_in_batch(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK && !job->in_batch)
        return JOB_FAIL(job, PACE_INVALID, "no batch is open; add gradients inside the inner loop");
    return status;
}

pace_status job_check_result(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK && job->loop.phase != PHASE_APPLY)
        return JOB_FAIL(job, PACE_INVALID, "there is no result; read it after the inner loop");
    return status;
}

pace_status pace_backward(pace_job *job, double loss, double weight)
{
    pace_status status = job_check_in_batch(job);
    if (status != PACE_OK || (status = job_check_position(job)) != PACE_OK)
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

pace_status job_check_segment(pace_job *job, uint32_t segment, enum segment_form segment_form,
                              bool lacks_data)
{
    if (segment >= job->spec.segments_count)
        return JOB_FAIL(job, PACE_INVALID, "there is no segment %u; the job has %u", segment,
                        job->spec.segments_count);
    const struct segment *about = &job->spec.segments[segment];
    bool sparse = about->role == ROLE_SPARSE_GRADIENT;
    if (about->role == ROLE_GATHERED)
        return JOB_FAIL(job, PACE_INVALID, "segment %s is gathered; use the calls with _bytes",
                        about->name);
    if (segment_form != EITHER && sparse != (segment_form == SPARSE))
        return JOB_FAIL(job, PACE_INVALID, "segment %s is %s; use the calls %s _rows", about->name,
                        sparse ? "sparse" : "dense", sparse ? "with" : "without");
    if (lacks_data && segment_elements(about) > 0)
        return JOB_FAIL(job, PACE_INVALID, "a pointer for segment %s is NULL", about->name);
    return PACE_OK;
}

static pace_status check_variable(pace_job *job, uint32_t segment, enum segment_form segment_form,
                                  bool lacks_data)
{
    pace_status status = job_check_segment(job, segment, segment_form, lacks_data);
    if (status == PACE_OK && job->spec.segments[segment].role == ROLE_CONSTANT)
        return JOB_FAIL(job, PACE_INVALID, "segment %s is a constant; give it another role",
                        job->spec.segments[segment].name);
    return status;
}

pace_status job_check_addition(pace_job *job, uint32_t segment, enum segment_form segment_form,
                               bool lacks_data)
{
    pace_status status = job_check_in_batch(job);
    if (status == PACE_OK && !job->loop.accumulator.weighed)
        return JOB_FAIL(job, PACE_INVALID, "the batch has no weight; call pace_backward() first");
    return status == PACE_OK ? check_variable(job, segment, segment_form, lacks_data) : status;
}

pace_status pace_add(pace_job *job, uint32_t segment, const void *data)
{
    pace_status status = job_check_addition(job, segment, DENSE, data == NULL);
    if (status == PACE_OK && loop_add(&job->loop, segment, data))
        return job_send(job, true);
    return job_check(job);
}

pace_status pace_batch_retract(pace_job *job)
{
    pace_status status = job_check_in_batch(job);
    if (status != PACE_OK)
        return status;
    accumulator_discard(&job->loop.accumulator);
    job->in_batch = false;
    return PACE_OK;
}

/* Sparse rows are summed on the host, so those on a GPU go through a copy. */
struct on_host {
    void *bytes;
    void *on_gpu; /* NULL if `bytes` is the program's own memory. */
};

static bool stage_on_host(pace_job *job, const void *address, size_t size, bool is_input,
                          struct on_host *out)
{
    *out = (struct on_host){(void *)address};
    if (size == 0 || !is_on_gpu(job->device, address))
        return true;
    *out = (struct on_host){malloc(size), (void *)address};
    if (out->bytes == NULL)
        device_run_out(job->device);
    else if (is_input)
        job->device->copy(job->device, out->bytes, address, size);
    return job_check(job) == PACE_OK;
}

/* Writes back the copy's first `size` bytes, and frees it. */
static void unstage(pace_job *job, struct on_host copy, size_t size)
{
    if (copy.on_gpu == NULL)
        return;
    job->device->copy(job->device, copy.on_gpu, copy.bytes, size);
    free(copy.bytes);
}

static size_t row_size(const pace_job *job, uint32_t segment)
{
    const struct segment *about = &job->spec.segments[segment];
    return segment_elements(about) / about->shape[0] * dtype_size(about->dtype);
}

static pace_status add_host_rows(pace_job *job, struct accumulator *to, uint32_t segment,
                                 size_t count, const uint64_t *rows, const void *data)
{
    const struct segment *about = &job->spec.segments[segment];
    for (size_t i = 0; rows != NULL && i < count; i++)
        if (rows[i] >= about->shape[0])
            return JOB_FAIL(job, PACE_INVALID,
                            "segment %s has %" PRIu64 " rows, so no row %" PRIu64, about->name,
                            about->shape[0], rows[i]);
    if (!accumulator_add_rows(to, segment, count, rows, data))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding rows to %s", about->name);
    return PACE_OK;
}

static pace_status add_rows(pace_job *job, struct accumulator *to, uint32_t segment, size_t count,
                            const uint64_t *rows, const void *data)
{
    struct on_host numbers;
    struct on_host values = {0};
    if (stage_on_host(job, rows, count * sizeof *rows, true, &numbers) &&
        stage_on_host(job, data, count * row_size(job, segment), true, &values))
        add_host_rows(job, to, segment, count, numbers.bytes, values.bytes);
    unstage(job, numbers, 0);
    unstage(job, values, 0);
    return job_check(job);
}

pace_status pace_add_rows(pace_job *job, uint32_t segment, size_t count, const uint64_t *rows,
                          const void *data)
{
    pace_status status =
        job_check_addition(job, segment, SPARSE, count > 0 && (rows == NULL || data == NULL));
    return status == PACE_OK ? add_rows(job, &job->loop.accumulator, segment, count, rows, data)
                             : status;
}

static pace_status begin_writing(pace_job *job, uint32_t segment, enum segment_form segment_form,
                                 bool lacks_data)
{
    pace_status status = job_check_updatable(job);
    if (status == PACE_OK)
        status = check_variable(job, segment, segment_form, lacks_data);
    if (status == PACE_OK &&
        !parameters_begin_writing(&job->loop.parameters, segment, &job->loop.pool, &job->error))
        return job_settle(job, PACE_NO_MEMORY);
    return status;
}

pace_status pace_write(pace_job *job, uint32_t segment, const void *data)
{
    pace_status status = begin_writing(job, segment, data == NULL ? EITHER : DENSE, false);
    if (status != PACE_OK || data == NULL)
        return status;
    const struct segment *about = &job->spec.segments[segment];
    struct on_host values;
    if (stage_on_host(job, data, segment_elements(about) * dtype_size(about->dtype), true, &values))
        accumulator_add(&job->loop.parameters.written, segment, values.bytes);
    unstage(job, values, 0);
    return job_check(job);
}

pace_status pace_write_rows(pace_job *job, uint32_t segment, size_t count, const uint64_t *rows,
                            const void *data)
{
    pace_status status =
        begin_writing(job, segment, SPARSE, count > 0 && (rows == NULL || data == NULL));
    return status == PACE_OK
               ? add_rows(job, &job->loop.parameters.written, segment, count, rows, data)
               : status;
}

pace_status pace_step_result(pace_job *job, pace_result *result)
{
    pace_status status = job_check_result(job);
    if (status != PACE_OK)
        return status;
    const struct loop *loop = &job->loop;
    bool discarded = loop_step_is_discarded(loop);
    bool skipped = !discarded && loop->local.merge != NULL && !loop->counted;
    struct epoch_step place;
    sharded_place_step(&job->loop, loop_step(loop), &place);
    pace_result out = {.loss = discarded ? NAN
                               : skipped ? local_loss_of(loop, loop->local.merge)
                                         : loop->progress.loss,
                       .skipped = skipped,
                       .weight = totals_footer(loop->totals, FOOTER_WEIGHT),
                       .discarded = discarded,
                       .counted = loop->counted,
                       .ends_epoch = place.ends_epoch,
                       .lr = loop->progress.lr,
                       .staleness = loop->async.staleness};
    return job_give_struct(job, &out, sizeof out, result);
}

pace_status pace_read(pace_job *job, uint32_t segment, void *data, bool *touched)
{
    pace_status status = job_check_result(job);
    if (status == PACE_OK)
        status = job_check_segment(job, segment, EITHER, data == NULL);
    if (touched != NULL)
        *touched = false;
    if (status != PACE_OK)
        return status;
    const struct segment *about = &job->spec.segments[segment];
    size_t size =
        about->role == ROLE_SPARSE_GRADIENT ? about->shape[0] * row_size(job, segment) : 0;
    struct on_host values;
    if (stage_on_host(job, data, size, false, &values) &&
        totals_read(&job->loop.layout, job->loop.totals, segment, values.bytes) && touched != NULL)
        *touched = true;
    unstage(job, values, size);
    return job_check(job);
}

pace_status pace_read_rows(pace_job *job, uint32_t segment, size_t capacity, uint64_t *rows,
                           void *data, size_t *count)
{
    pace_status status = job_check_result(job);
    if (status == PACE_OK)
        status =
            job_check_segment(job, segment, SPARSE,
                              count == NULL || (capacity > 0 && (rows == NULL || data == NULL)));
    if (count != NULL)
        *count = 0;
    if (status != PACE_OK || count == NULL)
        return status;
    const struct loop *loop = &job->loop;
    struct on_host numbers;
    struct on_host values = {0};
    *count = totals_read_rows(&loop->layout, loop->totals, segment, 0, NULL, NULL);
    capacity = min_u64(capacity, *count);
    if (stage_on_host(job, rows, capacity * sizeof *rows, false, &numbers) &&
        stage_on_host(job, data, capacity * row_size(job, segment), false, &values) && capacity > 0)
        totals_read_rows(&loop->layout, loop->totals, segment, capacity, numbers.bytes,
                         values.bytes);
    unstage(job, numbers, capacity * sizeof *rows);
    unstage(job, values, capacity * row_size(job, segment));
    return job_check(job);
}

/* The public calls that take a table of tensors. */
#include <stdlib.h>

#include "worker/api/group.h"
#include "worker/api/job.h"

/* Asking the driver about every pointer would take longer than all the rest, so the first and the
 * last stand for the others. */
static pace_status find_memory(pace_job *job, struct tensors *tensors)
{
    const void *first = NULL;
    const void *last = NULL;
    for (uint32_t i = 0; i < tensors->count; i++) {
        last = tensors->data[i] == NULL ? last : tensors->data[i];
        first = first == NULL ? last : first;
    }
    tensors->on_gpu = is_on_gpu(job->device, first);
    if (job_check(job) == PACE_OK && tensors->on_gpu != is_on_gpu(job->device, last))
        return JOB_FAIL(job, PACE_INVALID,
                        "a table has tensors on the host and on the GPU; make it two tables");
    return job_check(job);
}

static pace_status take_table(pace_job *job, const pace_table *given, bool of_buffers,
                              struct tensors *tensors)
{
    pace_table table;
    *tensors = (struct tensors){0};
    pace_status status = job_check(job);
    if (status != PACE_OK ||
        (status = job_take_struct(job, &table, sizeof table, given)) != PACE_OK)
        return status;
    if (!job->started)
        return JOB_FAIL(job, PACE_INVALID, "no step has begun; call pace_next_step() first");
    if (table.count > 0 && (table.segments == NULL || table.data == NULL))
        return JOB_FAIL(job, PACE_INVALID, "a table's segments or data are NULL");
    for (uint64_t i = 0; i < table.count; i++) {
        if (i > 0 && table.segments[i] <= table.segments[i - 1])
            return JOB_FAIL(job, PACE_INVALID, "a table's segments do not rise; sort them");
        if (job_check_segment(job, table.segments[i], DENSE, false) != PACE_OK)
            return job->failure;
        const struct segment *about = &job->spec.segments[table.segments[i]];
        if (about->role == ROLE_CONSTANT)
            return JOB_FAIL(job, PACE_INVALID,
                            "segment %s is a constant; leave it out of the table", about->name);
        if (of_buffers && (table.data[i] == NULL || segment_is_gradient(about)))
            return JOB_FAIL(job, PACE_INVALID, "segment %s is a gradient, or its data is NULL",
                            about->name);
    }
    *tensors = (struct tensors){(uint32_t)table.count, table.segments, table.data};
    return find_memory(job, tensors);
}

static pace_status take_table_to_add(pace_job *job, const pace_table *table, bool of_buffers,
                                     struct tensors *tensors)
{
    pace_status status = take_table(job, table, of_buffers, tensors);
    return status == PACE_OK && tensors->count > 0
               ? job_check_addition(job, tensors->segments[0], DENSE, false)
               : status;
}

pace_status pace_backward_on_gpu(pace_job *job, const double *loss, double weight)
{
    pace_status status = pace_backward(job, 0, weight);
    if (status != PACE_OK)
        return status;
    if (job->device == NULL || loss == NULL)
        return JOB_FAIL(job, PACE_INVALID, "the job has no GPU, or the loss is NULL");
    accumulator_add_loss(&job->loop.accumulator, loss);
    return job_check(job);
}

pace_status pace_add_table(pace_job *job, const pace_table *table)
{
    struct tensors tensors;
    pace_status status = take_table_to_add(job, table, false, &tensors);
    if (status != PACE_OK)
        return status;
    for (uint32_t i = 0; status == PACE_OK && i < tensors.count; i++) {
        if (tensors.data[i] == NULL || !loop_has_room_for(&job->loop, tensors.segments[i]))
            continue;
        if (tensors.on_gpu)
            accumulator_queue(&job->loop.accumulator, tensors.segments[i], tensors.data[i]);
        else if (loop_add(&job->loop, tensors.segments[i], tensors.data[i]))
            status = job_send(job, true);
    }
    gpu_flush(job->loop.layout.gpu);
    return job_check(job);
}

pace_status pace_read_table(pace_job *job, const pace_table *table)
{
    struct tensors tensors;
    if (job_check_result(job) == PACE_OK && take_table(job, table, false, &tensors) == PACE_OK)
        totals_read_table(&job->loop.layout, job->loop.totals, tensors);
    return job_check(job);
}

pace_status pace_table_checksums(pace_job *job, const pace_table *table, uint64_t *checksums)
{
    struct tensors tensors;
    pace_status status = take_table(job, table, false, &tensors);
    if (status != PACE_OK)
        return status;
    if (tensors.on_gpu || (checksums == NULL && tensors.count > 0))
        return JOB_FAIL(job, PACE_INVALID, "checksums need tensors on the host, and a place to go");
    for (uint32_t i = 0; i < tensors.count; i++) {
        const struct segment *about = &job->spec.segments[tensors.segments[i]];
        size_t size = segment_elements(about) * dtype_size(about->dtype);
        checksums[i] =
            tensors.data[i] == NULL ? 0 : kernels_best()->checksum(tensors.data[i], size);
    }
    return PACE_OK;
}

pace_status pace_buffers_keep(pace_job *job, const pace_table *table)
{
    struct tensors tensors;
    if (take_table(job, table, true, &tensors) == PACE_OK && tensors.count > 0 &&
        !kept_buffers_take(&job->loop.kept_buffers, &job->loop.layout, tensors) &&
        job_check(job) == PACE_OK)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while copying the buffers");
    return job_check(job);
}

static bool are_kept(pace_job *job, struct tensors tensors)
{
    if (tensors.count > 0 && !kept_buffers_match(&job->loop.kept_buffers, tensors))
        JOB_FAIL(job, PACE_INVALID, "these buffers are not those of the last pace_buffers_keep()");
    return tensors.count > 0 && job->failure == PACE_OK;
}

pace_status pace_buffers_add_changes(pace_job *job, const pace_table *table)
{
    struct tensors tensors;
    if (take_table_to_add(job, table, true, &tensors) != PACE_OK || !are_kept(job, tensors))
        return job_check(job);
    loop_add_changes(&job->loop, tensors);
    return job_check(job);
}

pace_status pace_buffers_restore(pace_job *job, const pace_table *table)
{
    struct tensors tensors;
    if (take_table(job, table, true, &tensors) == PACE_OK && are_kept(job, tensors))
        kept_buffers_restore(&job->loop.kept_buffers, &job->loop.layout, tensors);
    return job_check(job);
}

pace_status pace_job_lend(pace_job *job, size_t size, pace_buffer **buffer)
{
    pace_status status = job_check_result(job);
    if (buffer != NULL)
        *buffer = NULL;
    if (status != PACE_OK)
        return status;
    if (buffer == NULL || job->device != NULL)
        return JOB_FAIL(job, PACE_INVALID, "the job is on a GPU, or the buffer's place is NULL");
    pace_buffer *made = calloc(1, sizeof *made);
    error_set(&job->error, "out of memory");
    if (made == NULL || !pool_take(&job->loop.pool, max_u64(size, job->loop.layout.size),
                                   &made->span, &job->error)) {
        free(made);
        return job_settle(job, PACE_NO_MEMORY);
    }
    *buffer = made;
    return PACE_OK;
}

void pace_buffer_give_back(pace_buffer *buffer)
{
    if (buffer == NULL || buffer->connection != NULL || buffer->is_given_back)
        return;
    buffer->is_given_back = true;
    buffer_keep(buffer->span.buffer);
    buffer_unref(buffer->span.buffer);
}

/* The public calls of gathered segments. */
#include "common/tensor/sparse_rows.h"
#include "worker/api/job.h"

#define MOST_BYTES (256 * MIB)

static pace_status check_segment(pace_job *job, uint32_t segment, bool has_pointers)
{
    if (segment >= job->spec.segments_count || job->spec.segments[segment].role != ROLE_GATHERED)
        return JOB_FAIL(job, PACE_INVALID, "the job has no gathered segment %u", segment);
    return has_pointers ? PACE_OK
                        : JOB_FAIL(job, PACE_INVALID, "a pointer for segment %s is NULL",
                                   job->spec.segments[segment].name);
}

pace_status pace_add_bytes(pace_job *job, uint32_t segment, const void *data, size_t size)
{
    pace_status status = job_check_in_batch(job);
    if (status != PACE_OK || (status = check_segment(job, segment, data != NULL)) != PACE_OK)
        return status;
    const char *name = job->spec.segments[segment].name;
    if (job->loop.accumulator.added[segment])
        return JOB_FAIL(job, PACE_INVALID, "a batch has added to %s twice; join the bytes", name);
    if (size > MOST_BYTES)
        return JOB_FAIL(job, PACE_INVALID, "a batch adds over 256 MiB to %s; keep less of it",
                        name);
    if (!accumulator_add_bytes(&job->loop.accumulator, segment, data, size))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while adding to %s", name);
    return PACE_OK;
}

pace_status pace_read_bytes(pace_job *job, uint32_t segment, uint32_t *slot, const void **data,
                            size_t *size)
{
    pace_status status = job_check_result(job);
    bool has_pointers = slot != NULL && data != NULL && size != NULL;
    if (status == PACE_OK)
        status = check_segment(job, segment, has_pointers);
    if (status != PACE_OK || !has_pointers)
        return status;
    for (struct row_reader reader = rows_read(job->loop.totals.rows); rows_next(&reader);) {
        if (reader.row.segment != segment || reader.row.index < *slot)
            continue;
        *slot = (uint32_t)reader.row.index;
        *data = reader.values;
        *size = reader.row.size;
        return PACE_OK;
    }
    return PACE_END;
}

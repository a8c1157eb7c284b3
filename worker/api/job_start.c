/* Checks what the program has declared, and connects the job to its broker. */
#include <stdlib.h>

#include "common/os/limits.h"
#include "worker/api/job.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"

static pace_status add_segment_of_stream(pace_job *job)
{
    uint64_t shape[2];
    struct segment own =
        (job->spec.stream ? positions_segment : sharded_segment)(&job->spec, shape);
    uint32_t number;
    if (pace_segment_add(job, own.name, (pace_role)own.role, (pace_dtype)own.dtype, own.shape_count,
                         own.shape, &number) == PACE_OK)
        job->spec.segments[number].bound = own.bound;
    return job->failure;
}

size_t job_most_indices(const struct spec *spec)
{
    return (size_t)(spec->merges ? spec->batch_size : spec->micro_batch) + 1;
}

static pace_status start(pace_job *job, bool awaits_step)
{
    pace_status status = job_open_gpu(job);
    if (status != PACE_OK || job->started)
        return status;
    bool has_segments = job->spec.segments_count > 0;
    if (!spec_is_indexable(&job->spec) && add_segment_of_stream(job) != PACE_OK)
        return job->failure;
    job->started = true;
    /* The library's optimizers and the servers need room for every segment. */
    EACH (segment, &job->spec, segments)
        segment->frozen &= !job->spec.async && job->loop.parameters.items_count == 0;
    if (!spec_check(&job->spec, &job->error))
        return job_settle(job, PACE_INVALID);
    /* A joiner or a resume would otherwise silently go on from its own initial weights. */
    if (has_segments && job->state.tree.entries_count <= 1 && !job->options.manual_state)
        return JOB_FAIL(job, PACE_INVALID,
                        "the job has no state; add its weights with pace_state_add_tensor()");
    if ((job->spec.async && job_check_async(job) != PACE_OK) ||
        (job->spec.local_steps > 0 && job_check_local(job) != PACE_OK) ||
        job_finish_description(job) != PACE_OK)
        return job->failure;
    job->indices = calloc(job_most_indices(&job->spec), sizeof *job->indices);
    if (job->indices == NULL ||
        !loop_init(&job->loop, &job->spec, broker_client_has_broker(), job->device))
        return job_check(job) != PACE_OK ? job->failure
                                         : JOB_FAIL(job, PACE_NO_MEMORY, "%s",
                                                    job->loop.error.text[0] != '\0'
                                                        ? job->loop.error.text
                                                        : "out of memory while starting the job");
    job->loop.share_pool.available = job->loop.copy_pool.available = machine_memory_available;
    uint32_t gpu = job->device == NULL ? 0 : (uint32_t)job->device->ordinal;
    struct message hello = {MSG_HELLO,
                            .hello = {.role = CHANNEL_JOB,
                                      .spec = job->spec,
                                      .on_gpu = job->device != NULL,
                                      .gpu = gpu,
                                      .state_size = tree_lay_out(&job->state.tree),
                                      .description = job->description},
                            .data = job->loop.progress_word};
    if (awaits_step && broker_client_has_broker())
        hello.hello.frozen = loop_offer_frozen(&job->loop, &job->state);
    if (job_settle(job, broker_client_connect(&job->broker_client, hello, &job->error)) != PACE_OK)
        return job->failure;
    if (job->broker_client.channel != NULL && !loop_note_initial_weights(&job->loop, &job->state))
        return JOB_FAIL(job, PACE_NO_MEMORY, "%s", job->loop.error.text);
    return job_check(job);
}

pace_status job_start(pace_job *job)
{
    return start(job, false);
}

pace_status job_start_for_step(pace_job *job)
{
    return start(job, true);
}

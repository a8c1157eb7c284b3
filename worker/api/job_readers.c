/* The public calls for sharded streams. */
#include "worker/api/job.h"

static pace_status check_sharded(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK && (job->spec.shards == 0 || !job->started))
        return JOB_FAIL(job, PACE_INVALID,
                        "the job has no readers; give it shards, and call pace_next_step() first");
    return status;
}

static pace_status check_reader(pace_job *job, uint32_t reader)
{
    pace_status status = check_sharded(job);
    if (status == PACE_OK && reader >= spec_slots(&job->spec))
        return JOB_FAIL(job, PACE_INVALID, "there is no reader %u; the job has %u", reader,
                        spec_slots(&job->spec));
    return status;
}

static pace_status give_position(pace_job *job, struct reader_position at, pace_position *position)
{
    pace_position out = {.reader = at.reader,
                         .part = at.part,
                         .offset = at.offset,
                         .shard = at.dealt.shard,
                         .sample = at.sample,
                         .stride = at.dealt.stride,
                         .length = readers_length(&job->loop.sharded.readers, at.dealt.shard),
                         .seen = readers_seen(&job->loop.sharded.readers, at.dealt.shard)};
    return job_give_struct(job, &out, sizeof out, position);
}

pace_status pace_reader_locate(pace_job *job, uint64_t epoch, uint32_t reader, uint64_t offset,
                               pace_position *position)
{
    struct reader_position at;
    pace_status status = check_reader(job, reader);
    if (status != PACE_OK)
        return status;
    return readers_locate(&job->loop.sharded.readers, epoch, reader, offset, &at)
               ? give_position(job, at, position)
               : PACE_END;
}

pace_status pace_reader_shard(pace_job *job, uint64_t epoch, uint32_t reader, uint32_t part,
                              pace_position *position)
{
    pace_status status = check_reader(job, reader);
    if (status != PACE_OK)
        return status;
    if (part >= sampler_parts(&job->spec))
        return PACE_END;
    struct shard_part dealt = sampler_deal(&job->spec, epoch, reader, part);
    return give_position(job, (struct reader_position){reader, part, 0, dealt, dealt.first},
                         position);
}

pace_status pace_reader_wanted(pace_job *job, pace_position *position)
{
    pace_status status = check_sharded(job);
    return status == PACE_OK ? give_position(job, job->loop.sharded.wanted, position) : status;
}

pace_status job_fail_on_data(pace_job *job)
{
    pace_job_fail(job, job->error.text);
    return job_settle(job, PACE_MISMATCH);
}

pace_status pace_shard_report(pace_job *job, uint64_t shard, uint64_t samples, bool is_whole)
{
    pace_status status = check_sharded(job);
    if (status != PACE_OK)
        return status;
    if (shard >= job->spec.shards || samples > MAX_BYTES)
        return JOB_FAIL(job, PACE_INVALID,
                        "shard %" PRIu64 " is said to have %" PRIu64 " samples; the job has %u "
                        "shards, each with up to 2^46",
                        shard, samples, job->spec.shards);
    return readers_learn(&job->loop.sharded.readers, (uint32_t)shard,
                         length_fact(samples, is_whole), &job->error)
               ? PACE_OK
               : job_fail_on_data(job);
}

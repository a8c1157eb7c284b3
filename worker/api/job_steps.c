/* The public calls that give the program its steps and batches. */
#include <stdlib.h>

#include "common/os/clock.h"
#include "common/tensor/sampler.h"
#include "worker/api/job.h"
#include "worker/api/sigterm.h"
#include "worker/loop/local.h"
#include "worker/loop/sharded.h"

enum {
    /* A buffer that has been idle for this long is given back. */
    TRIM_MS = 10000,
    STALE_MS = 20,
};

/* Below this size, copying a state into fresh pages is quicker than warning the worker to
 * prefault. */
#define COLD_FROM (32 * MIB)

static void prepare_for_copies(pace_job *job)
{
    struct loop *loop = &job->loop;
    struct state_size size = loop->state_size;
    uint32_t shares = loop->assign.save_is_near ? loop->assign.shares : 0;
    prefault_prepare(&job->prefault, shares == 0 ? 0 : size.tree + size.tensors / shares,
                     &loop->share_pool);
    prefault_prepare(&job->copy_prefault, loop->assign.donates ? size.tree + size.tensors : 0,
                     &loop->copy_pool);
    /* Joins are rare, so a whole copy's memory is not kept for the next. */
    if (!loop->assign.donates)
        pool_free_idle(&loop->copy_pool);
    loop->progress.cold =
        size.tensors >= COLD_FROM && (!loop->assign.donates || job->copy_prefault.running);
}

pace_status pace_next_step(pace_job *job, pace_step *step)
{
    enum loop_action next_action = LOOP_WAIT;
    pace_status status = job_start_for_step(job);
    if (status != PACE_OK)
        return status;
    if (job->loop.departing)
        return JOB_FAIL(job, PACE_INVALID, "this worker has departed; free its job");
    if (job->loop.phase == PHASE_INNER)
        return JOB_FAIL(job, PACE_INVALID,
                        "the last step is unfinished; call pace_next_batch() until PACE_END");
    if (job->loop.map.open)
        return JOB_FAIL(job, PACE_INVALID,
                        "a map is unfinished; call pace_map_next() until PACE_END");
    bool returns = job->loop.away;
    /* A request of pace_job_secure() may have been left unanswered. */
    if (returns)
        job->asked = PACE_OK;
    if (job->broker_client.channel != NULL && job->loop.end == NULL)
        sigterm_catch(job);
    /* After a long time outside the library, a message may say that the step is already done. */
    if ((returns || clock_now_ms() - job->result_at_ms > STALE_MS) && job_receive(job) != PACE_OK)
        return job->failure;
    if ((status = job_drive(job, loop_next_step, &next_action)) != PACE_OK)
        return status;
    /* A worker with slots reports its progress along with its contribution, unless the broker needs
     * the memory of a large result back before that. */
    bool is_large = job->loop.layout.size >= STREAM_FROM;
    if ((returns || job->loop.replaying || is_large) && job_send(job, true) != PACE_OK)
        return job->failure;
    prepare_for_copies(job);
    if (clock_now_ms() >= job->trim_at_ms) {
        pool_trim(&job->loop.pool);
        pool_trim(&job->loop.share_pool);
        if (job->device != NULL)
            device_trim(job->device);
        job->trim_at_ms = clock_now_ms() + TRIM_MS;
    }
    uint64_t number = loop_step(&job->loop);
    const struct owed *owed = &job->loop.owed;
    struct epoch_step place;
    struct epoch_step oldest;
    sharded_place_step(&job->loop, owed->passes_count > 0 ? owed->passes[0].batch : number,
                       &oldest);
    sharded_place_step(&job->loop, number, &place);
    pace_step out = {.number = number,
                     .epoch = place.epoch,
                     .index = place.index,
                     .seed = sampler_step_seed(&job->spec, number),
                     .ends_epoch = place.ends_epoch,
                     .replaying = job->loop.replaying,
                     .accepts_changes = job->loop.assign.accepts_changes,
                     .merged = loop_step_is_merged(&job->loop),
                     .has_owed = range_length(owed_due(owed, loop_round(&job->loop), number)) > 0,
                     .oldest_epoch = job->spec.async ? 0 : oldest.epoch};
    return job_give_struct(job, &out, sizeof out, step);
}

static pace_status give_batch(pace_job *job, uint64_t step, struct range pass, struct range samples,
                              uint64_t *indices, pace_batch *batch)
{
    const struct assign *assign = &job->loop.assign;
    const struct spec *spec = &job->spec;
    struct epoch_step place = {spec_step_in_order(spec, step) / spec_steps_per_epoch(spec)};
    bool is_sharded = spec->shards > 0;
    if (is_sharded && !sharded_place_step(&job->loop, step, &place))
        return PACE_END;
    if (!is_sharded)
        sampler_fill_samples(spec, step, samples, indices);
    pace_batch out = {
        .slot = pass.begin,
        .slots = range_length(pass),
        .count = range_length(samples),
        .indices = is_sharded ? NULL : indices,
        .seed = sampler_slot_seed(spec, step, pass.begin / passes_grain(assign->passes)),
        .first_slot = assign->slots.begin,
        .end_slot = assign->slots.end,
        .sends_early = indices != job->peeked && job->loop.early_sender.number != 0,
        .epoch = place.epoch,
        .offset = is_sharded ? place.index * sampler_count(spec, step, pass.begin) : 0,
        .step = step};
    return job_give_struct(job, &out, sizeof out, batch);
}

pace_status pace_next_batch(pace_job *job, pace_batch *batch)
{
    enum loop_action next_action = LOOP_WAIT;
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (job->loop.phase == PHASE_APPLY)
        return PACE_END;
    if (job->loop.phase != PHASE_INNER)
        return JOB_FAIL(job, PACE_INVALID, "no step is open; call pace_next_step() first");
    if (job->spec.every_rank && job_check_position(job) != PACE_OK)
        return job->failure;
    if (job->in_batch) {
        job->slots_timed += range_length(job->loop.pass);
        job_time_passes(job);
        job->gpu_is_behind = job->device != NULL;
    }
    /* The plan may have changed during the last slot. */
    if (job->in_batch && job->loop.inbox == NULL && job_receive(job) != PACE_OK)
        return job->failure;
    job->in_batch = false;
    if ((status = job_drive(job, loop_next_slot, &next_action)) != PACE_OK)
        return status;
    if (next_action == LOOP_RESULT) {
        job->result_at_ms = clock_now_ms();
        job->slots_us = job->slots_timed = 0;
        job->gpu_is_behind = false;
        return PACE_END;
    }
    job->in_batch = true;
    job->slot_began_us = clock_now_us();
    return give_batch(job, job->loop.pass_batch, job->loop.pass, job->loop.pass_samples,
                      job->indices, batch);
}

static pace_status peek(pace_job *job, uint64_t step, struct range pass, pace_batch *batch)
{
    if (job->spec.stream || (job->spec.shards > 0 && !job->started) ||
        step >= job->spec.total_steps ||
        sampler_pass_count(&job->spec, job->loop.assign.passes, loop_batch(&job->loop, step),
                           pass) == 0)
        return PACE_END;
    if (job->peeked == NULL &&
        (job->peeked = calloc(job_most_indices(&job->spec), sizeof *job->peeked)) == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while listing a slot's samples");
    step = loop_batch(&job->loop, step);
    return give_batch(job, step, pass,
                      sampler_pass_samples(&job->spec, job->loop.assign.passes, step, pass),
                      job->peeked, batch);
}

pace_status pace_peek_batch(pace_job *job, uint64_t step, uint32_t slot, pace_batch *batch)
{
    pace_status status = job_check(job);
    return status == PACE_OK ? peek(job, step, (struct range){slot, slot + 1}, batch) : status;
}

pace_status pace_peek_pass(pace_job *job, uint64_t step, uint32_t slot, pace_batch *batch)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    const struct assign *assign = &job->loop.assign;
    return peek(job, step, passes_first(assign->passes, (struct range){slot, assign->slots.end}),
                batch);
}

pace_status pace_job_expect_overflows(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK)
        job->loop.expects_overflows = true;
    return status;
}

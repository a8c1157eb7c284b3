/* The public calls of the step loop: the driver of worker/loop/loop.h. */
#include <stdlib.h>
#include <string.h>

#include "common/os/clock.h"
#include "common/os/limits.h"
#include "common/tensor/sampler.h"
#include "worker/api/job.h"
#include "worker/api/sigterm.h"
#include "worker/loop/positions.h"
#include "worker/loop/sharded.h"

enum {
    /* A buffer that has been idle for this long is given back. */
    TRIM_MS = 10000,
    STALE_MS = 20,
    SPIN_US = 300,
    LONGEST_NAP_US = 2000,
};

/* Below this size, copying a state into fresh pages is quicker than warning the worker to
 * prefault. */
#define COLD_FROM (32 * MIB)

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

static size_t most_indices(const struct spec *spec)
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
        job_finish_description(job) != PACE_OK)
        return job->failure;
    job->indices = calloc(most_indices(&job->spec), sizeof *job->indices);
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

pace_status job_send(pace_job *job, bool flush)
{
    if (job->broker_client.channel == NULL)
        return standalone_answer(&job->standalone, &job->loop, &job->error)
                   ? PACE_OK
                   : job_settle(job, PACE_NO_MEMORY);
    job_queue_metrics(job);
    return job_settle(
        job, broker_client_send(&job->broker_client, &job->loop.outbox, flush, &job->error));
}

static pace_status receive(pace_job *job)
{
    if (job->broker_client.channel == NULL)
        return PACE_OK;
    return job_settle(job,
                      broker_client_receive(&job->broker_client, &job->loop.inbox, &job->error));
}

static pace_status wait_for_broker(pace_job *job, uint64_t deadline_ms)
{
    pace_status status = job_send(job, false);
    if (status != PACE_OK || job->broker_client.channel == NULL)
        return status;
    status = broker_client_wait(&job->broker_client, deadline_ms, &job->loop.inbox, &job->error);
    return status < 0 ? job_settle(job, status) : status;
}

/* NCCL cannot wake this thread, so it polls. Each nap is a small fraction of the wait so far. */
static pace_status wait_for_nccl(pace_job *job, uint64_t deadline_ms)
{
    uint64_t now_us = clock_now_us();
    if (job->polling_since_us == 0)
        job->polling_since_us = now_us;
    uint64_t waited_us = now_us - job->polling_since_us;
    uint64_t nap_us = waited_us < SPIN_US ? 0 : min_u64(waited_us / 16, LONGEST_NAP_US);
    pace_status status = job_send(job, false);
    if (status == PACE_OK && job->broker_client.channel != NULL)
        status = broker_client_nap(&job->broker_client, nap_us, &job->loop.inbox, &job->error);
    if (status < 0)
        return job_settle(job, status);
    return clock_now_ms() >= deadline_ms ? PACE_AGAIN : status;
}

/* With manual state, the request is first returned to the caller, who answers by repeating the
 * call. */
static bool caller_goes_first(pace_job *job, pace_status request)
{
    job->asked = job->options.manual_state && job->asked != request ? request : PACE_OK;
    return job->asked != PACE_OK;
}

static pace_status save(pace_job *job)
{
    if (caller_goes_first(job, PACE_SAVE_STATE))
        return PACE_SAVE_STATE;
    if (loop_is_about_to_copy(&job->loop)) {
        prefault_finish(&job->prefault, &job->loop.share_pool);
        prefault_finish(&job->copy_prefault, &job->loop.copy_pool);
    }
    if (!loop_save(&job->loop, &job->state))
        return JOB_FAIL(job, PACE_NO_MEMORY, "%s", job->loop.error.text);
    return job_send(job, true);
}

pace_status job_refuse(pace_job *job)
{
    outbox_send(&job->loop.outbox, TO_BROKER, 0,
                &(struct message){MSG_END, .end = {END_REFUSED, .reason = job->error.text}});
    job_send(job, true);
    return job_settle(job, PACE_MISMATCH);
}

pace_status pace_incoming_refuse(pace_job *job, const char *reason)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (job->asked != PACE_LOAD_STATE || reason == NULL)
        return JOB_FAIL(job, PACE_INVALID, "no state is incoming, or the reason is NULL");
    error_set(&job->error, "%s", reason);
    return job_refuse(job);
}

static pace_status load(pace_job *job)
{
    if (caller_goes_first(job, PACE_LOAD_STATE))
        return PACE_LOAD_STATE;
    if (!job->options.manual_state && !state_load(&job->state, &job->loop.incoming, &job->error)) {
        error_set(&job->error,
                  "%s; run the job's own program, or start a new job with another --dir",
                  job->error.text);
        return job_refuse(job);
    }
    if (job_check(job) == PACE_OK)
        loop_loaded(&job->loop);
    return job->failure;
}

static pace_status end(pace_job *job)
{
    static const pace_status statuses[] = {[END_WITHOUT_STATE] = PACE_STOPPED,
                                           [END_FAILED] = PACE_FAILED,
                                           [END_REFUSED] = PACE_MISMATCH};
    const struct end *end = job->loop.end;
    job_quit_nccl_comm(job);
    pace_status sent = job_send(job, true);
    sigterm_release(job);
    if (end->ending != END_COMPLETE)
        return JOB_FAIL(job, statuses[end->ending], "%s", end->reason);
    return sent == PACE_OK ? PACE_END : sent;
}

static void time_passes(pace_job *job)
{
    uint64_t now_us = clock_now_us();
    job->slots_us += now_us - job->slot_began_us;
    job->slot_began_us = now_us;
    job->loop.progress.slot_ns = 1000 * job->slots_us / job->slots_timed;
}

pace_status job_drive(pace_job *job, enum loop_action (*next)(struct loop *),
                      enum loop_action *next_action)
{
    uint64_t deadline = job->options.wait_ms == 0 ? NEVER : clock_now_ms() + job->options.wait_ms;
    pace_status status = PACE_OK;
    while (status == PACE_OK) {
        if (job->preempted && !job->retiring) {
            job->retiring = true;
            outbox_send(&job->loop.outbox, TO_BROKER, 0, &(struct message){.type = MSG_RETIRE});
            if ((status = job_send(job, true)) != PACE_OK)
                return status;
        }
        if ((*next_action = next(&job->loop)) != LOOP_POLL)
            job->polling_since_us = 0;
        if (job->gpu_is_behind)
            time_passes(job);
        job->gpu_is_behind &= job->loop.nccl_comm.computing && *next_action != LOOP_RESULT &&
                              *next_action != LOOP_SLOT;
        switch (*next_action) {
        case LOOP_SEND:
            status = job_send(job, true);
            break;
        case LOOP_POLL:
            status = wait_for_nccl(job, deadline);
            break;
        case LOOP_WAIT:
            status = wait_for_broker(job, deadline);
            break;
        case LOOP_SAVE:
            status = save(job);
            break;
        case LOOP_LOAD:
            status = load(job);
            break;
        case LOOP_END:
            return end(job);
        case LOOP_READ:
            return PACE_READ_AHEAD;
        case LOOP_BROKEN:
            if (job_check(job) != PACE_OK)
                return job->failure;
            if (job->loop.sharded.is_unsound) {
                job->error = job->loop.error;
                return job_fail_on_data(job);
            }
            return JOB_FAIL(job, job->loop.out_of_memory ? PACE_NO_MEMORY : PACE_FAILED, "%s",
                            job->loop.error.text);
        default:
            return PACE_OK;
        }
    }
    return status;
}

static void prepare_for_copies(pace_job *job)
{
    struct loop *loop = &job->loop;
    struct state_size size = loop->state_size;
    uint32_t shares = loop->assign.save_is_near ? loop->assign.shares : 0;
    prefault_prepare(&job->prefault, shares == 0 ? 0 : size.tree + size.tensors / shares,
                     &loop->share_pool);
    prefault_prepare(&job->copy_prefault, loop->assign.donates ? size.tree + size.tensors : 0,
                     &loop->copy_pool);
    loop->progress.cold =
        size.tensors >= COLD_FROM && (!loop->assign.donates || job->copy_prefault.running);
}

pace_status pace_next_step(pace_job *job, pace_step *step)
{
    enum loop_action next_action = LOOP_WAIT;
    pace_status status = start(job, true);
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
    if ((returns || clock_now_ms() - job->result_at_ms > STALE_MS) && receive(job) != PACE_OK)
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
        pool_trim(&job->loop.copy_pool);
        if (job->device != NULL)
            device_trim(job->device);
        job->trim_at_ms = clock_now_ms() + TRIM_MS;
    }
    uint64_t number = loop_step(&job->loop);
    struct epoch_step place;
    sharded_place_step(&job->loop, number, &place);
    pace_step out = {.number = number,
                     .epoch = place.epoch,
                     .index = place.index,
                     .seed = sampler_step_seed(&job->spec, number),
                     .ends_epoch = place.ends_epoch,
                     .replaying = job->loop.replaying,
                     .accepts_changes = job->loop.assign.accepts_changes};
    return job_give_struct(job, &out, sizeof out, step);
}

static pace_status give_batch(pace_job *job, uint64_t step, struct range pass, uint64_t *indices,
                              pace_batch *batch)
{
    const struct assign *assign = &job->loop.assign;
    const struct spec *spec = &job->spec;
    step = loop_batch(&job->loop, step);
    struct epoch_step place = {step / spec_steps_per_epoch(spec)};
    bool is_sharded = spec->shards > 0;
    if (is_sharded && !sharded_place_step(&job->loop, step, &place))
        return PACE_END;
    if (!is_sharded)
        sampler_fill(spec, assign->passes, step, pass, indices);
    pace_batch out = {
        .slot = pass.begin,
        .slots = range_length(pass),
        .count = sampler_pass_count(spec, assign->passes, step, pass),
        .indices = is_sharded ? NULL : indices,
        .seed = sampler_slot_seed(spec, step, pass.begin / passes_grain(assign->passes)),
        .first_slot = assign->slots.begin,
        .end_slot = assign->slots.end,
        .sends_early = indices != job->peeked && job->loop.early_sender.number != 0,
        .epoch = place.epoch,
        .offset = is_sharded ? place.index * sampler_count(spec, step, pass.begin) : 0};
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
        time_passes(job);
        job->gpu_is_behind = job->device != NULL;
    }
    /* The plan may have changed during the last slot. */
    if (job->in_batch && job->loop.inbox == NULL && receive(job) != PACE_OK)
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
    return give_batch(job, loop_step(&job->loop), job->loop.pass, job->indices, batch);
}

static pace_status peek(pace_job *job, uint64_t step, struct range pass, pace_batch *batch)
{
    if (job->spec.stream || (job->spec.shards > 0 && !job->started) ||
        step >= job->spec.total_steps ||
        sampler_pass_count(&job->spec, job->loop.assign.passes, loop_batch(&job->loop, step),
                           pass) == 0)
        return PACE_END;
    if (job->peeked == NULL &&
        (job->peeked = calloc(most_indices(&job->spec), sizeof *job->peeked)) == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while listing a slot's samples");
    return give_batch(job, step, pass, job->peeked, batch);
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

pace_status pace_job_expect_overflows(pace_job *job)
{
    pace_status status = job_check(job);
    if (status == PACE_OK)
        job->loop.expects_overflows = true;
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

/* The driver of worker/loop/loop.h: it does the I/O that the state machine asks for. */
#include "common/os/clock.h"
#include "worker/api/job.h"
#include "worker/api/sigterm.h"

enum {
    SPIN_US = 300,
    LONGEST_NAP_US = 2000,
};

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

pace_status job_receive(pace_job *job)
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

static pace_status use_values(pace_job *job)
{
    if (caller_goes_first(job, PACE_SET_VALUES))
        return PACE_SET_VALUES;
    if (!loop_use_values(&job->loop))
        return JOB_FAIL(job, PACE_NO_MEMORY, "%s", job->loop.error.text);
    pace_status status = job_check(job) == PACE_OK ? job_send(job, true) : job->failure;
    bool is_news = job->options.manual_state && loop_writes_values(&job->loop);
    return status == PACE_OK && is_news ? PACE_NEW_VALUES : status;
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

void job_time_passes(pace_job *job)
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
            job_time_passes(job);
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
        case LOOP_VALUES:
            status = use_values(job);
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

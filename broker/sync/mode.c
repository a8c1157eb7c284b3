#include "broker/sync/mode.h"

#include "broker/allreduce/allreduce.h"
#include "broker/allreduce/retransmit.h"
#include "broker/checkpoint/exit_save.h"
#include "broker/replica/replica.h"
#include "broker/sync/merge.h"
#include "broker/sync/nccl_comm.h"
#include "broker/sync/nccl_step.h"
#include "broker/sync/nccl_upload.h"
#include "broker/sync/pace.h"
#include "broker/sync/round.h"
#include "broker/sync/step.h"

static void on_fence(struct broker *broker)
{
    /* No sum outlives its plan. */
    step_close_comm(broker);
    merge_close_comm(broker);
}

static void clear(struct broker *broker)
{
    step_close_comm(broker);
    merge_clear(broker);
}

static void on_plan(struct broker *broker)
{
    EACH (worker, broker, workers) {
        worker->session.sync.nccl_rank.host_chunks = 0;
        pace_on_plan(broker, worker);
    }
    if (plan_has_local_steps(broker->plan))
        merge_open_comm(broker);
    else
        step_open_comm(broker);
}

static void on_loss(struct broker *broker, uint64_t peer)
{
    if (step_comm_with_peers(broker) != NULL)
        comm_rewind(step_comm_with_peers(broker), peer);
}

static void discount_absence(struct broker *broker, uint64_t absence_ms)
{
    EACH (worker, broker, workers) {
        worker->session.sync.pace.assigned_at_ms += absence_ms;
        worker->session.sync.nccl_rank.aborting_since_ms += absence_ms;
    }
    if (broker->nccl_comm.since_ms != NEVER)
        broker->nccl_comm.since_ms += absence_ms;
}

static bool take_gradients(struct broker *broker, struct worker *worker,
                           const struct message *message)
{
    switch (message->type) {
    case MSG_CONTRIBUTE:
        return step_on_contribution(broker, worker, message);
    case MSG_EARLY_SEND:
        return step_on_early_send(broker, worker, message);
    case MSG_NCCL_READY:
        return nccl_step_on_ready(broker, worker, message);
    case MSG_HOST_CHUNK:
        return nccl_step_on_host_chunk(broker, worker, message);
    case MSG_DELTA:
        return merge_on_delta(broker, worker, message);
    default:
        return message->type != MSG_PUSH;
    }
}

static bool on_session_message(struct broker *broker, struct worker *worker,
                               struct message *message)
{
    if (!worker->session.admitted)
        return true;
    bool possible = worker->session.ended || take_gradients(broker, worker, message);
    if (message->type == MSG_PROGRESS)
        pace_on_progress(worker);
    if (message->type == MSG_ASK_MERGE)
        round_on_ask(worker, &message->ask_merge);
    if (message->type == MSG_STOP)
        round_on_stop(worker);
    if (message->type == MSG_NCCL_EVENT)
        nccl_comm_on_event(broker, worker, &message->nccl_event);
    pace_on_delivery(broker, worker);
    return possible;
}

static void on_session_close(struct broker *broker, struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    if (planned != NULL && range_length(planned->slots) > 0)
        pace_on_lost_slots(broker, &worker->backoff);
}

static bool has_local_steps(const struct session *session)
{
    return session->hello->hello.spec.local_steps > 0;
}

static void send_commands(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct session *session = &worker->session;
    if (nccl_upload_holds_back(broker, worker))
        return;
    /* A worker that has begun a step past the job's end discards it, and must load the final
     * state. */
    bool is_past_base = has_local_steps(session) ? session->replica.local.entered > plan->base.step
                                                 : session_enters_step_after(session, plan->base);
    if (job_has_ended(plan->outcome) && plan->base.plan != 0 && !session->departing &&
        is_past_base) {
        replica_discard(worker);
        session->sync.assigned = (struct assign){0};
    }
    if (replica_bring_up_to_date(broker, worker) && !has_local_steps(session))
        step_assign(broker, worker);
}

static bool is_busy(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    const struct nccl_rank *rank = &session->sync.nccl_rank;
    /* Nobody can tell which rank holds NCCL up, so the reduction has a deadline of its own. */
    if (rank->reducing)
        return rank->computing || broker->nccl_comm.size == 1;
    if (rank->computing || rank->host_chunks > 0 || rank->aborting || replica_has_orders(session))
        return true;
    if (has_local_steps(session))
        return round_awaits_slots(broker, worker) || merge_is_held_up_by(broker, worker);
    return session_enters_step_after(session, session->replica.given) &&
           session->sync.delivered < range_length(session->sync.assigned.slots);
}

void sync_take_results(struct broker *broker)
{
    if (plan_has_local_steps(broker->plan))
        round_take_results(broker);
    else
        step_take_results(broker);
}

const struct mode_ops sync_mode = {
    .on_fence = on_fence,
    .on_plan = on_plan,
    .on_loss = on_loss,
    .discount_absence = discount_absence,
    .clear = clear,
    .on_session_message = on_session_message,
    .on_session_close = on_session_close,
    .send_commands = send_commands,
    .is_busy = is_busy,
    .answer_leaver = exit_save_answer_replica,
    .order_exit_save = exit_save_order_replica,
    .refusal_reason =
        "it delivered slots that are not its own; use one version of Paceline for the whole job",
};

#include "broker/sync/step.h"

#include "broker/allreduce/allreduce.h"
#include "broker/checkpoint/exit_save.h"
#include "broker/checkpoint/save.h"
#include "broker/replica/replica.h"
#include "broker/replica/result_log.h"
#include "broker/sync/nccl_step.h"
#include "broker/sync/nccl_upload.h"
#include "broker/workers/session.h"
#include "common/util/assert.h"
#include "common/util/xalloc.h"

void step_assign(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    if (planned == NULL || session->replica.holds.step < broker->head ||
        broker->head >= plan->stop_at || exit_save_holds_back(broker, worker))
        return;
    ASSERT(!broker_is_fenced(broker) && session_is_active(session));
    bool in_step = versions_equal(session->sync.assigned.state, session->replica.holds);
    bool had_none = range_length(session->sync.assigned.slots) == 0;
    /* A follower is told only if it is in a step, with slots from an older plan. */
    if (range_length(planned->slots) == 0 ? !in_step || had_none
                                          : in_step && session->sync.assigned.plan == plan->number)
        return;
    uint64_t step = session->replica.holds.step;
    step_tell_assignment(broker, worker,
                         (struct assign){session->replica.holds, plan->number, planned->slots,
                                         .nccl_comm = range_length(planned->slots) > 0
                                                          ? nccl_step_choose(broker, step)
                                                          : 0});
}

void step_tell_assignment(struct broker *broker, struct worker *worker, struct assign assign)
{
    const struct plan *plan = broker->plan;
    const struct plan_worker *planned = broker_planned(broker, worker);
    struct session *session = &worker->session;
    if (!versions_equal(session->sync.assigned.state, assign.state) ||
        !ranges_equal(session->sync.assigned.slots, assign.slots))
        session->sync.pace.assigned_at_ms = broker->now_ms;
    assign.exact = plan->exact;
    assign.leader = planned->leader;
    assign.shares = planned->share < plan->shares ? plan->shares : 0;
    assign.stopping = plan->stopping && plan->asked_stop_at != 0;
    assign.donates = broker->now_ms < session->replica.warm_by_ms;
    assign.accepts_changes = plan->accepts_changes;
    assign.passes = plan->passes;
    assign.thawed = plan->thawed;
    assign.save_is_near = saves_are_near(broker, worker);
    assign.nccl_bf16 = broker->last_reply->nccl_bf16 && broker->workers_count > 1;
    if (broker->sync.comm != NULL && !session->hello->hello.on_gpu)
        assign.early_size = comm_early_size(broker->sync.comm);
    session->sync.assigned = assign;
    session->sync.delivered = session->sync.nccl_rank.ready_slots = 0;
    broker_tell(broker, worker, CHANNEL_JOB, &(struct message){MSG_ASSIGN, .assign = assign});
}

bool step_on_contribution(struct broker *broker, struct worker *worker,
                          const struct message *message)
{
    const struct contribute *contribute = &message->contribute;
    struct input input = {contribute->slots, message->data, message->rows, contribute->early_send};
    bool assigned = session_was_assigned(&worker->session, contribute);
    /* The worker has delivered, even if the plan is over. */
    if (assigned)
        worker->session.sync.delivered += range_length(contribute->slots);
    return broker->sync.comm == NULL || contribute->plan != step_plan(broker) ||
           (assigned && comm_contribute(broker->sync.comm, contribute->state.step,
                                        &broker->plan->table, &input));
}

bool step_on_early_send(struct broker *broker, const struct worker *worker,
                        const struct message *message)
{
    const struct early_send *early_send = &message->early_send;
    struct input input = {early_send->of.slots, message->data,
                          .early_send = early_send->of.early_send};
    return broker->sync.comm == NULL || early_send->of.plan != broker->plan->number ||
           (session_was_assigned(&worker->session, &early_send->of) &&
            worker->session.sync.assigned.early_size > 0 &&
            comm_send_early(broker->sync.comm, early_send->of.state.step, &input,
                            early_send->ranges, early_send->ranges_count));
}

struct comm *step_new_comm(const struct broker *broker, struct comm_config config)
{
    const struct plan *plan = broker->plan;
    struct {
        struct comm_member *items;
        uint32_t items_count;
    } members = {0};
    bool has_slots = false;
    EACH (node, plan, nodes) {
        if (node->excluded)
            continue;
        *APPEND(&members, items) = (struct comm_member){node->incarnation, plan_node_slots(node),
                                                        node->owner, node->workers_count > 0};
        has_slots |= range_length(plan_node_slots(node)) > 0;
    }
    config.id = plan->number;
    config.members = members.items;
    config.members_count = members.items_count;
    config.slots = plan->slots;
    struct comm *comm = has_slots && !broker_is_excluded(broker) ? comm_new(&config) : NULL;
    free(members.items);
    return comm;
}

void step_open_comm(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    ASSERT(broker->sync.comm == NULL);
    broker->sync.comm =
        step_new_comm(broker, (struct comm_config){.exact = plan->exact,
                                                   .first_sequence = plan->base.step,
                                                   .table = &plan->table,
                                                   .resources = broker_comm_resources(broker)});
}

void step_open_local_comm(struct broker *broker, uint32_t id)
{
    struct comm_member self = {broker->config.incarnation, step_slots(broker), true, true};
    ASSERT(broker->sync.comm == NULL);
    broker->sync.comm = comm_new(&(struct comm_config){
        id, &self, 1, range_length(self.slots), .first_sequence = step_current(broker),
        .table = &broker->plan->table, .resources = broker_comm_resources(broker)});
}

void step_close_comm(struct broker *broker)
{
    comm_free(broker->sync.comm);
    broker->sync.comm = NULL;
    nccl_step_forget(&broker->nccl_comm);
}

void step_advance_comm(struct broker *broker, struct comm *comm)
{
    /* What a fenced node has told the coordinator must stay true. */
    ASSERT(!broker_is_fenced(broker));
    if (comm_advance(comm))
        broker_wake_now(broker);
    if (comm_failure(comm) != NULL)
        broker_fail(broker, comm_failure(comm));
}

void step_take_results(struct broker *broker)
{
    const struct plan *plan = broker->plan;
    if (broker->sync.comm == NULL)
        return;
    step_advance_comm(broker, broker->sync.comm);
    for (struct allreduce_result outcome; comm_take(broker->sync.comm, &outcome);) {
        struct result result = {{outcome.sequence + 1, plan->number},
                                lineage_at(&plan->lineage, outcome.sequence)};
        replicas_add_result(broker, result, outcome.data, outcome.rows);
        nccl_upload_begin(broker, result, outcome.data);
        span_drop(&outcome.data);
        span_drop(&outcome.rows);
    }
    if (!result_log_is_short(&broker->result_log, table_size(&plan->table)))
        return;
    comm_announce_low_watermark(broker->sync.comm);
    replicas_drop_applied(broker, comm_common_low_watermark(broker->sync.comm));
}

struct comm *step_comm_with_peers(const struct broker *broker)
{
    return plan_has_local_steps(broker->plan) ? broker->sync.merge.comm : broker->sync.comm;
}

void step_on_chunk(struct broker *broker, struct message *message)
{
    if (step_comm_with_peers(broker) != NULL && message->part.comm == broker->plan->number)
        comm_receive(step_comm_with_peers(broker), message);
}

void step_on_watermark(struct broker *broker, const struct message *message)
{
    if (broker->sync.comm != NULL && message->watermark.comm == broker->plan->number)
        comm_hear_low_watermark(broker->sync.comm, message->envelope.sender,
                                message->watermark.low_watermark);
}

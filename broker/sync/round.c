#include "broker/sync/round.h"

#include "broker/checkpoint/exit_save.h"
#include "broker/checkpoint/save.h"
#include "broker/replica/donor.h"
#include "broker/replica/replica.h"
#include "broker/replica/unmerged.h"
#include "broker/sync/merge.h"
#include "broker/sync/nccl_step.h"
#include "broker/sync/step.h"
#include "broker/workers/liveness.h"
#include "common/tensor/merge.h"

enum {
    /* A node that is behind when another begins a merge does its remaining steps only if they take
     * less than this, or than this part of the round so far. */
    LEAST_GRACE_MS = 200,
    GRACE_PARTS = 8,
    /* Leavers wait for a merge for at most this long, and this part of the time that they have. */
    LAST_MERGE_MS = 15000,
    LAST_MERGE_PARTS = 4,
};

/* Who takes part */

static bool is_holder(const struct broker *broker, const struct worker *worker)
{
    const struct plan_worker *planned = broker_planned(broker, worker);
    return planned != NULL && range_length(planned->slots) > 0;
}

/* Whether the next merge is of steps from before the plan. */
static bool merges_old_steps(const struct broker *broker)
{
    return broker->plan->local.unmerged_plan != 0 && broker->sync.merge.sequence == 0;
}

static bool has_state(const struct session *session)
{
    return session_is_active(session) && !session->departing && !session_needs_state(session);
}

/* Whether the next merge may have the worker's steps. */
static bool takes_part(const struct broker *broker, const struct worker *worker)
{
    return is_holder(broker, worker) && has_state(&worker->session) &&
           worker->session.replica.local.plan == (merges_old_steps(broker)
                                                      ? broker->plan->local.unmerged_plan
                                                      : broker->plan->number);
}

static bool is_member(const struct broker *broker, const struct worker *worker)
{
    return takes_part(broker, worker) && range_length(worker->session.sync.round.slots) > 0 &&
           worker->session.replica.local.done == broker->sync.round.step;
}

struct census {
    uint32_t holders, members;
    uint32_t ready;     /* Holders that could begin a round. */
    bool has_unmerged;  /* Among those that take part. */
    bool lacks_result;  /* One of those has yet to be given the last merge. */
    bool is_held_back;  /* A holder is wanted for an exit save. */
    bool awaits_length; /* A holder has found that its stream ends, which the plan does not know. */
    struct worker *sender; /* The best one to give the node's part of a merge, or NULL. */
};

static bool is_better_sender(const struct worker *one, const struct worker *other)
{
    const struct local_progress *own = &one->session.replica.local;
    const struct local_progress *theirs = &other->session.replica.local;
    return own->done != theirs->done ? own->done > theirs->done : own->entered < theirs->entered;
}

static bool can_send(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    return takes_part(broker, worker) && !session->away &&
           session->replica.holds.step == broker->head &&
           session->replica.local.done > broker->head;
}

static struct census take_census(struct broker *broker)
{
    struct census census = {0};
    EACH (planned, plan_find_node(broker->plan, broker->config.incarnation), workers)
        census.holders += range_length(planned->slots) > 0;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        bool is_current = session->replica.holds.step == broker->head;
        if (!is_holder(broker, worker))
            continue;
        census.members += is_member(broker, worker);
        census.ready += has_state(session) && is_current && !session->away &&
                        !session->replica.local.is_unmerged;
        census.has_unmerged |= takes_part(broker, worker) && session->replica.local.is_unmerged;
        census.lacks_result |= takes_part(broker, worker) && !is_current;
        census.is_held_back |= exit_save_holds_back(broker, worker);
        census.awaits_length |= session->length != 0 &&
                                session->length < broker->plan->local.total_steps &&
                                session->length <= broker->sync.round.step + 1;
        if (can_send(broker, worker) &&
            (census.sender == NULL || is_better_sender(worker, census.sender)))
            census.sender = worker;
    }
    return census;
}

/* Where rounds end */

static uint64_t next_multiple(uint64_t step, uint64_t period)
{
    return period == 0 ? NEVER : step - step % period + period;
}

/* The next step at which every node must hold the same weights. The job's last step is a round of
 * its own, since it may have to be done again. */
static uint64_t next_full_merge(const struct plan *plan, uint64_t step)
{
    const struct local_plan *local = &plan->local;
    uint64_t next =
        next_multiple(step + local->first_step, local->steps_per_epoch) - local->first_step;
    next = min_u64(min_u64(next, plan->stop_at), next_multiple(step, plan->save_every));
    next = min_u64(next, plan->save_at > step ? plan->save_at : NEVER);
    return min_u64(next, step + 1 < local->total_steps ? local->total_steps - 1 : NEVER);
}

static uint64_t round_end(const struct plan *plan, uint64_t from)
{
    return min_u64(next_multiple(from, plan->local.steps), next_full_merge(plan, from));
}

static bool end_may_overlap(const struct broker *broker, uint64_t from)
{
    const struct plan *plan = broker->plan;
    return merge_overlap_steps(plan->local.steps) > 0 && !merges_old_steps(broker) &&
           range_length(broker_planned_slots(broker)) < plan->slots &&
           round_end(plan, from) < next_full_merge(plan, from);
}

static bool is_last_round(const struct broker *broker)
{
    return broker->head + 1 >= broker->plan->local.total_steps;
}

/* Steps */

static void withdraw_step(struct broker *broker)
{
    step_close_comm(broker);
    broker->sync.round.has_open_step = false;
}

static void close_round(struct broker *broker)
{
    withdraw_step(broker);
    EACH (worker, broker, workers)
        worker->session.sync.round.slots = (struct range){0};
}

static void open_round(struct broker *broker)
{
    struct round *round = &broker->sync.round;
    close_round(broker);
    if (is_last_round(broker))
        donor_keep_last_step(broker);
    round->slots = broker_planned_slots(broker);
    round->step = broker->head;
    round->began_ms = broker->now_ms;
    EACH (worker, broker, workers) {
        if (!is_holder(broker, worker))
            continue;
        worker->session.sync.round.slots = broker_planned(broker, worker)->slots;
        worker->session.sync.round.node_slots = round->slots;
        unmerged_begin_round(worker, broker->plan->number);
    }
}

/* Each member's slots grow until they meet the next member's. */
static void deal_slots(struct broker *broker)
{
    struct range *last = NULL;
    EACH (worker, broker, workers) {
        struct range *slots = &worker->session.sync.round.slots;
        if (!is_member(broker, worker)) {
            *slots = (struct range){0};
            continue;
        }
        if (last == NULL)
            slots->begin = broker->sync.round.slots.begin;
        else
            last->end = slots->begin;
        last = slots;
    }
    if (last != NULL)
        last->end = broker->sync.round.slots.end;
}

/* NCCL's ranks are the plan's holders, so it can sum only if those are the members. */
static void assign_step(struct broker *broker, const struct census *census)
{
    struct round *round = &broker->sync.round;
    if (broker->sync.comm == NULL || round->members != census->members) {
        deal_slots(broker);
        step_close_comm(broker);
        step_open_local_comm(broker, ++round->number);
        round->members = census->members;
    }
    round->has_open_step = true;
    round->assigned_at_ms = broker->now_ms;
    EACH (worker, broker, workers) {
        struct session *session = &worker->session;
        if (!is_member(broker, worker))
            continue;
        step_tell_assignment(
            broker, worker,
            (struct assign){{round->step, session->replica.local.plan},
                            round->number,
                            session->sync.round.slots,
                            .nccl_comm = census->members == census->holders
                                             ? nccl_step_choose(broker, round->step)
                                             : 0,
                            .asks = session->sync.round.asks,
                            .ends_job = is_last_round(broker)});
        if (!stop_forbids(session->stop, &session->sync.assigned))
            unmerged_enter_step(worker);
        liveness_track(broker, worker);
    }
}

void round_finish_step(struct broker *broker, struct span data, struct span rows, bool on_gpu)
{
    struct round *round = &broker->sync.round;
    round->node_steps++;
    uint64_t took_us = 1000 * (broker->now_ms - round->assigned_at_ms);
    round->step_us = round->step_us == 0 ? took_us : (3 * round->step_us + took_us) / 4;
    EACH (worker, broker, workers) {
        if (!is_member(broker, worker))
            continue;
        struct result result = {{round->step + 1, round->number},
                                worker->session.sync.assigned.state,
                                on_gpu,
                                .is_local = true,
                                .asks = worker->session.sync.round.asks};
        broker_tell(broker, worker, CHANNEL_JOB,
                    &(struct message){MSG_RESULT, .result = result, .data = data, .rows = rows});
        unmerged_finish_step(worker, round->node_steps);
    }
    round->step++;
    round->has_open_step = false;
}

/* Merges */

static void order_merge(struct broker *broker, struct worker *sender, bool overlaps)
{
    const struct plan *plan = broker->plan;
    uint32_t number = merge_begin(broker, sender, overlaps);
    EACH (worker, broker, workers) {
        struct round_part *part = &worker->session.sync.round;
        bool goes_on = overlaps && is_member(broker, worker);
        if (worker != sender && !goes_on)
            continue;
        part->asks_at_order = part->asks;
        part->owes_delta |= worker == sender;
        broker_tell(broker, worker, CHANNEL_JOB,
                    &(struct message){MSG_MERGE, .merge = {number, part->asks, worker == sender,
                                                           goes_on, overlaps, part->node_slots,
                                                           plan->passes, plan->local.outer}});
        if (goes_on)
            unmerged_go_on(worker);
        liveness_track(broker, worker);
    }
}

/* A node always does one step, so that it keeps learning how long those take. */
static bool is_too_late(const struct broker *broker)
{
    const struct round *round = &broker->sync.round;
    uint64_t wanted = broker->sync.merge.heard_step;
    if (wanted == 0 || round->step <= broker->head)
        return false;
    uint64_t left = wanted - min_u64(wanted, round->step);
    uint64_t grace_ms = max_u64(LEAST_GRACE_MS, (broker->now_ms - round->began_ms) / GRACE_PARTS);
    return left == 0 ||
           (left > 1 && (double)left * (double)round->step_us > 1e3 * (double)grace_ms);
}

/* Whether something on this node waits for a merged state. */
static bool needs_merge(struct broker *broker, const struct census *census)
{
    return census->has_unmerged && (census->members < census->holders || census->is_held_back ||
                                    donor_awaits_merge(broker) || round_holds_leavers(broker));
}

static void merge_if_due(struct broker *broker, const struct census *census)
{
    const struct round *round = &broker->sync.round;
    bool is_old = merges_old_steps(broker);
    bool is_at_end =
        !is_old && census->members > 0 && round->step >= round_end(broker->plan, broker->head);
    bool is_needed = needs_merge(broker, census);
    /* A step is open at the end only if the merge that it overlaps has been withdrawn. */
    if (round->has_open_step && !is_at_end)
        return;
    if (census->sender != NULL && (is_old || is_at_end || is_needed || is_too_late(broker))) {
        order_merge(broker, census->sender,
                    round->has_open_step ||
                        (is_at_end && !is_needed && end_may_overlap(broker, broker->head)));
        return;
    }
    bool is_awaited = broker->sync.merge.heard_step != 0;
    bool is_idle = census->members == 0 || census->is_held_back;
    bool awaits_return = census->has_unmerged && census->members == 0;
    if (census->sender == NULL && !is_last_round(broker) &&
        (is_old ? is_awaited || !awaits_return : is_awaited && is_idle)) {
        close_round(broker);
        merge_abstain(broker);
    }
}

static bool may_begin_step(struct broker *broker, const struct census *census)
{
    const struct plan *plan = broker->plan;
    const struct merge *merge = &broker->sync.merge;
    uint64_t step = broker->sync.round.step;
    if (census->members == 0 || merges_old_steps(broker) || census->is_held_back ||
        census->awaits_length || needs_merge(broker, census))
        return false;
    if (merge->stage == MERGE_IDLE)
        return step < round_end(plan, broker->head);
    return merge->overlaps && step < min_u64(round_end(plan, merge->step),
                                             merge->step + merge_overlap_steps(plan->local.steps));
}

static bool may_open_round(const struct broker *broker, const struct census *census)
{
    const struct plan *plan = broker->plan;
    bool awaits_holders = plan->local.awaits_holders && broker->head == plan->base.step &&
                          broker->last_reply->holders_ready != plan->number &&
                          broker->sync.merge.heard_step == 0;
    return census->members == 0 && census->ready == census->holders && !awaits_holders &&
           !merges_old_steps(broker) && broker->head < plan->stop_at;
}

static bool reloads_holders(struct broker *broker)
{
    uint64_t trained_to = 0;
    bool reloads = false;
    EACH (worker, broker, workers)
        if (is_holder(broker, worker))
            trained_to = max_u64(trained_to, worker->session.replica.trained_to);
    EACH (worker, broker, workers)
        reloads |=
            is_holder(broker, worker) && unmerged_reload_if_behind(broker, worker, trained_to);
    return reloads;
}

/* No merge will have such steps, and the node cannot go on without the holder. */
static void discard_lost_steps(struct broker *broker)
{
    EACH (worker, broker, workers) {
        const struct replica *replica = &worker->session.replica;
        if (is_holder(broker, worker) && replica->local.is_unmerged && !merges_old_steps(broker) &&
            replica->local.plan != broker->plan->number && replica->holds.step == broker->head) {
            replica_discard(worker);
            broker_wake_now(broker);
        }
    }
}

/* A worker that has asked for a stop enters no step until a plan tells it to, and no plan will come
 * to a node that is held back. */
static void drop_stopped_members(struct broker *broker)
{
    EACH (worker, broker, workers) {
        struct session *session = &worker->session;
        if (exit_save_holds_back(broker, worker) &&
            stop_forbids(session->stop, &session->sync.assigned))
            session->sync.round.slots = (struct range){0};
    }
}

static void watch_leavers(struct broker *broker)
{
    struct round *round = &broker->sync.round;
    bool is_leaving = broker->draining;
    bool has_unmerged = false;
    EACH (worker, broker, workers) {
        is_leaving |= worker->session.retiring && !worker->session.departing;
        has_unmerged |= is_holder(broker, worker) && worker->session.replica.local.is_unmerged;
    }
    uint64_t grace_ms = broker->config.grace_ms == 0 ? NEVER : broker->config.grace_ms;
    if (is_leaving && !round->is_leaving)
        round->hold_until_ms = broker->now_ms + min_u64(LAST_MERGE_MS, grace_ms / LAST_MERGE_PARTS);
    round->is_leaving = is_leaving;
    if (round->hold_until_ms != 0 &&
        (!has_unmerged || broker_is_due(broker, round->hold_until_ms))) {
        round->hold_until_ms = 0;
        heartbeat_soon(broker);
    }
}

bool round_holds_leavers(const struct broker *broker)
{
    return broker->sync.round.hold_until_ms != 0;
}

void round_advance(struct broker *broker)
{
    struct round *round = &broker->sync.round;
    struct merge *merge = &broker->sync.merge;
    if (plan_has_local_steps(broker->plan) || round->is_leaving)
        watch_leavers(broker);
    if (merge->comm == NULL || range_length(broker_planned_slots(broker)) == 0)
        return;
    discard_lost_steps(broker);
    drop_stopped_members(broker);
    struct census census = take_census(broker);
    if (census.lacks_result)
        return;
    if (merge->stage == MERGE_ORDERED) {
        const struct worker *sender = &broker->workers[merge->sender];
        const struct round_part *part = &sender->session.sync.round;
        if (!can_send(broker, sender) || part->asks != part->asks_at_order)
            merge_withdraw(broker);
    }
    if (census.members > 0 && census.members < census.holders && !census.has_unmerged) {
        close_round(broker);
        census.members = 0;
    }
    if (census.members == 0 || round->step >= broker->plan->stop_at)
        withdraw_step(broker);
    if (merge->stage == MERGE_IDLE && may_open_round(broker, &census) && !reloads_holders(broker)) {
        open_round(broker);
        census = take_census(broker);
    }
    if (merge->stage == MERGE_IDLE)
        merge_if_due(broker, &census);
    if (round->has_open_step ? broker->sync.comm == NULL || round->members != census.members
                             : may_begin_step(broker, &census))
        assign_step(broker, &census);
}

void round_take_results(struct broker *broker)
{
    const struct merge *merge = &broker->sync.merge;
    if (broker->sync.comm != NULL) {
        struct allreduce_result outcome;
        step_advance_comm(broker, broker->sync.comm);
        if (comm_take(broker->sync.comm, &outcome)) {
            round_finish_step(broker, outcome.data, outcome.rows, false);
            span_drop(&outcome.data);
            span_drop(&outcome.rows);
        }
    }
    uint64_t overlapped = merge->stage == MERGE_SUMMING && merge->overlaps ? merge->step : NEVER;
    if (!merge_advance(broker))
        return;
    broker->sync.round.began_ms = broker->now_ms;
    if (overlapped != broker->head)
        close_round(broker);
}

void round_on_ask(struct worker *worker, const struct ask_merge *ask)
{
    worker->session.sync.round.asks = ask->asks;
    worker->session.sync.round.owes_delta = false;
    worker->session.sync.round.slots = (struct range){0};
    unmerged_stop_at(worker, ask->step);
}

void round_on_stop(struct worker *worker)
{
    const struct session *session = &worker->session;
    if (stop_forbids(session->stop, &session->sync.assigned))
        unmerged_stop_at(worker, session->replica.local.done);
}

bool round_awaits_slots(const struct broker *broker, const struct worker *worker)
{
    const struct sync_session *sync = &worker->session.sync;
    return broker->sync.round.has_open_step && range_length(sync->round.slots) > 0 &&
           worker->session.replica.local.entered > broker->sync.round.step &&
           sync->delivered < range_length(sync->assigned.slots);
}

/* What a broker does for one of its workers in async mode. It keeps the worker's request until that
 * is answered, and makes it again under each new plan.
 *
 * A worker hears that its push counts only after every server has answered a pull for that commit.
 * So no single loss can take back what a worker has been told. */
#include <string.h>

#include "broker/core.h"
#include "common/book.h"
#include "common/must.h"

enum {
    /* A batch is overdue after the patience, or this many times what its worker usually takes. */
    OWN_PACES = 3,
    /* Weights that have used up more than this part of the staleness are not worth starting on. */
    FRESH_FRACTION = 8,
};

static struct attempt attempt_of(const struct broker *broker, const struct worker *worker)
{
    return (struct attempt){broker->config.incarnation, worker->trainee.agent.ticket,
                            worker->index};
}

static void tell_sequencer(struct broker *broker, struct errand errand)
{
    if (async_is_on(&broker->async))
        errands_send(broker, broker->async.sequencer_box, errand);
}

static void end_request(struct agent *agent, enum agent_phase phase)
{
    pull_clear(&agent->pull);
    message_unref(agent->push);
    agent->push = NULL;
    agent->phase = phase;
    agent->granted = agent->overdue = agent->leaving = false;
}

void agent_on_freeze(struct agent *agent)
{
    pull_clear(&agent->pull);
    agent->asked = agent->granted = false;
    agent->save.attempt.ticket = 0;
}

/* A push that is on its way settles its own lease. */
static void withdraw(struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    bool pushed = agent->phase == AGENT_PUSHING && agent->pull.depth != DEPTH_STATE;
    if (agent->phase != AGENT_IDLE && !pushed)
        tell_sequencer(broker, (struct errand){ERRAND_RELEASE, attempt_of(broker, worker)});
    end_request(agent, AGENT_IDLE);
}

static void release_save(struct broker *broker, struct agent *agent)
{
    if (agent->save.attempt.ticket != 0 && !agent->save.overdue)
        tell_sequencer(broker, (struct errand){ERRAND_RELEASE, agent->save.attempt});
    agent->save.overdue = true;
}

void agent_stand_down(struct broker *broker, struct worker *worker)
{
    withdraw(broker, worker);
    release_save(broker, &worker->trainee.agent);
}

bool agent_owes(const struct agent *agent)
{
    return agent->phase == AGENT_IDLE || agent->phase == AGENT_WORKING || agent->founding != 0;
}

static void on_want(struct broker *broker, struct worker *worker, struct want want)
{
    struct agent *agent = &worker->trainee.agent;
    withdraw(broker, worker);
    agent->phase = AGENT_WANTING;
    agent->serial = want.serial;
    agent->idle = want.idle;
    agent->asked = false;
}

void agent_begin_leaving(struct broker *broker, struct worker *worker)
{
    on_want(broker, worker, (struct want){.idle = true});
    worker->trainee.agent.leaving = true;
    broker->wake_at_ms = broker->now_ms;
}

void agent_end_leaving(struct broker *broker, struct worker *worker)
{
    if (worker->trainee.agent.leaving)
        withdraw(broker, worker);
}

static bool on_push(struct broker *broker, struct worker *worker, struct message *message)
{
    struct agent *agent = &worker->trainee.agent;
    struct timesheet *sheet = &worker->trainee.timesheet;
    struct error error;
    if (agent->phase != AGENT_WORKING ||
        !update_fits(&message->push.update, &worker->trainee.hello->hello.spec, &error))
        return false;
    uint64_t took_ms = max_u64(1, broker->now_ms - agent->since_ms);
    sheet->pace_ms = sheet->pace_ms == 0 ? took_ms : (3 * sheet->pace_ms + took_ms) / 4;
    agent->phase = AGENT_PUSHING;
    agent->serial = message->push.serial;
    agent->push = message_ref(message);
    agent->asked = false;
    return true;
}

static bool on_found(struct broker *broker, struct worker *worker, const struct message *message)
{
    const struct plan *plan = broker->plan;
    struct agent *agent = &worker->trainee.agent;
    if (message->found.id.save.attempt != agent->founding)
        return true;
    agent->founding = 0;
    if (!async_is_on(&broker->async) || message->found.id.save.attempt != plan->number)
        return true;
    uint64_t size = depth_size(&broker->async.striping, DEPTH_STATE);
    if (message->data.size != STRIPES * size ||
        !arrears_fit(&message->found.arrears, plan->base.step))
        return false;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        EACH (node, plan, nodes)
            if ((shard_stripes(&node->shard) & stripe_bit(stripe)) != 0)
                errands_ship(broker, (uint32_t)(node - plan->nodes),
                             (struct errand){ERRAND_STRIPE, .index = stripe, .depth = DEPTH_STATE,
                                             .arrears = message->found.arrears},
                             span_slice(message->data, stripe * size, size));
    agent->replica = (struct replica){plan->number, plan->base.step, plan->base};
    return true;
}

static void on_snapshot(struct broker *broker, struct agent *agent, struct share_id id)
{
    if (agent->save.attempt.ticket == 0 ||
        (id.save.attempt != broker->plan->number && !save_is_parting(id.save)) ||
        id.save.state.step != agent->save.step)
        return;
    /* A save that is due stays so, since only a failure of that one is tried again. */
    tell_sequencer(broker, (struct errand){agent->save.leaving ? ERRAND_RELEASE : ERRAND_SAVED,
                                           agent->save.attempt, .step = agent->save.step});
    agent->save.attempt.ticket = 0;
}

bool agent_ask_for_save(struct broker *broker, const struct worker *worker)
{
    if (async_is_on(&broker->async))
        tell_sequencer(broker, (struct errand){ERRAND_PARTING, attempt_of(broker, worker)});
    return async_is_on(&broker->async);
}

bool agent_on_message(struct broker *broker, struct worker *worker, struct message *message)
{
    if (message->type == MSG_WANT)
        on_want(broker, worker, message->want);
    if (message->type == MSG_LEAVE)
        (message->leave.away ? agent_stand_down : agent_end_leaving)(broker, worker);
    if (message->type == MSG_SNAPSHOT)
        on_snapshot(broker, &worker->trainee.agent, message->snapshot);
    if (message->type == MSG_NO_SNAPSHOT)
        on_snapshot(broker, &worker->trainee.agent, message->no_snapshot.id);
    if (message->type == MSG_FOUND && worker->trainee.admitted)
        return on_found(broker, worker, message);
    return message->type != MSG_PUSH || on_push(broker, worker, message);
}

static void give_verdict(struct broker *broker, struct worker *worker, bool counted)
{
    struct agent *agent = &worker->trainee.agent;
    const struct push *push = &agent->push->push;
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_VERDICT, .verdict = {agent->serial, counted, agent->age}});
    agent->rejected = counted ? 0 : agent->batch + 1;
    broker->async.recomputed += !counted;
    if (counted) {
        worker->process.has_stepped = true;
        worker->process.step = agent->batch + 1;
        worker->process.commits++;
        broker->progress = (struct progress){
            lineage_at(&broker->plan->lineage, agent->replica.oldest), push->loss, push->lr};
        readings_on_progress(broker);
    }
    end_request(agent, AGENT_IDLE);
}

static void give_lease(struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    broker_tell(broker, worker, LINK_JOB,
                &(struct message){MSG_LEASE, .lease = {agent->serial, agent->batch}});
    end_request(agent, AGENT_WORKING);
    agent->since_ms = broker->now_ms;
}

static void on_lease(struct broker *broker, struct worker *worker, const struct errand *lease)
{
    struct agent *agent = &worker->trainee.agent;
    agent->granted = true;
    agent->batch = lease->batch;
    if (agent->replica.era != 0 &&
        lease->step <= agent->replica.oldest + broker->guide->staleness / FRESH_FRACTION)
        give_lease(broker, worker);
    else
        pull_begin(broker, worker, lease->step);
}

static void on_commit(struct broker *broker, struct worker *worker, uint64_t step, uint64_t age)
{
    worker->trainee.agent.granted = true;
    worker->trainee.agent.age = age;
    pull_begin(broker, worker, step);
}

static bool is_answer_to_pull(const struct errand *errand)
{
    return errand->attempt.ticket != 0 &&
           (errand->kind == ERRAND_STRIPE || errand->kind == ERRAND_PULLED);
}

void agent_take(struct broker *broker, const struct delivery *delivery)
{
    const struct errand *errand = delivery->errand;
    if (errand->attempt.origin != broker->config.incarnation ||
        errand->attempt.worker >= broker->workers_count)
        return;
    struct worker *worker = &broker->workers[errand->attempt.worker];
    struct agent *agent = &worker->trainee.agent;
    bool awaited = errand->attempt.ticket == agent->ticket && agent->asked && !agent->granted &&
                   (agent->phase == AGENT_WANTING || agent->phase == AGENT_PUSHING);
    bool for_save = errand->depth == DEPTH_STATE;
    if (is_answer_to_pull(errand) &&
        (for_save ? awaited : errand->attempt.ticket == agent->pull.ticket))
        pull_take(broker, &agent->pull, delivery);
    else if (errand->kind == ERRAND_PULLED && for_save)
        tell_sequencer(broker, (struct errand){ERRAND_RELEASE, errand->attempt});
    if (!awaited || for_save || delivery->box != broker->async.sequencer_box)
        return;
    if (errand->kind == ERRAND_LEASE && agent->phase == AGENT_WANTING)
        on_lease(broker, worker, errand);
    if (errand->kind == ERRAND_COMMIT && agent->phase == AGENT_PUSHING)
        on_commit(broker, worker, errand->step, errand->age);
    if (errand->kind == ERRAND_REJECT && agent->phase == AGENT_PUSHING)
        give_verdict(broker, worker, false);
}

/* The rows in these stripes. It holds a reference. */
static struct span select_rows(struct async *async, struct span rows, uint64_t stripes)
{
    struct span chosen;
    struct error error;
    if (stripes == ALL_STRIPES || rows.size == 0)
        return span_ref(rows);
    if (!pool_take(&async->inbound, rows.size, &chosen, &error))
        out_of_memory();
    chosen.size = 0;
    for (struct row_reader reader = rows_read(rows); rows_next(&reader);) {
        if ((stripes & stripe_bit(reader.row.index % STRIPES)) == 0)
            continue;
        size_t size = sizeof reader.row + reader.row.size;
        memcpy(span_bytes(chosen) + chosen.size, reader.values - sizeof reader.row, size);
        chosen.size += size;
    }
    return chosen;
}

static void push_to(struct broker *broker, const struct worker *worker, uint32_t box)
{
    const struct agent *agent = &worker->trainee.agent;
    const struct plan_shard *shard = &broker->plan->nodes[box].shard;
    const struct message *push = agent->push;
    struct extent primary = striping_extent(&broker->async.striping, shard->primary);
    struct extent backup = striping_extent(&broker->async.striping, shard->backup);
    struct span lanes[GRADIENT_LANES] = {
        span_slice(push->data, primary.offset, primary.size),
        span_slice(push->data, backup.offset, backup.size),
        select_rows(&broker->async, push->rows, shard_stripes(shard))};
    struct attempt attempt = attempt_of(broker, worker);
    errands_send(broker, box,
                 (struct errand){ERRAND_PUSH, attempt, agent->batch, .since = agent->replica.oldest,
                                 .size = lanes[LANE_ROWS].size, .update = push->push.update});
    for (uint32_t lane = 0; push->push.update.actions_count > 0 && lane < GRADIENT_LANES; lane++)
        if (lanes[lane].size > 0)
            errands_ship(broker, box, (struct errand){ERRAND_GRADIENT, attempt, .index = lane},
                         lanes[lane]);
    span_drop(&lanes[LANE_ROWS]);
}

static bool push_is_whole(const struct striping *striping, const struct message *push)
{
    return push->push.update.actions_count == 0 ||
           (push->data.size >= striping->image_size && push->rows.size <= striping->all_rows_size);
}

/* The last plan may have committed it without our hearing. */
static void send_push(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct agent *agent = &worker->trainee.agent;
    const struct commit *won = book_winner(&plan->serving.book, attempt_of(broker, worker));
    if (won != NULL && !broker->async.server.open)
        return;
    agent->asked = true;
    if (won != NULL) {
        on_commit(broker, worker, plan->base.step, won->age);
    } else if (agent->replica.era == 0 || !push_is_whole(&broker->async.striping, agent->push)) {
        tell_sequencer(broker, (struct errand){ERRAND_RELEASE, attempt_of(broker, worker)});
        give_verdict(broker, worker, false);
    } else {
        if (!broker->async.server.open)
            tell_sequencer(broker,
                           (struct errand){ERRAND_CLAIM, attempt_of(broker, worker), agent->batch});
        EACH (node, plan, nodes)
            if (shard_stripes(&node->shard) != 0)
                push_to(broker, worker, (uint32_t)(node - plan->nodes));
    }
}

static void ask(struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    /* Where a job stops must not depend on how soon the coordinator hears of it. */
    bool held_back = worker->trainee.stop.at != 0 && !broker->plan->stopping;
    held_back |= parting_holds_back(broker, worker) || worker->process.only_saves;
    if (agent->phase == AGENT_PUSHING) {
        send_push(broker, worker);
    } else if (agent->phase == AGENT_WORKING) {
        agent->asked = true;
        if (agent->replica.era != 0 && !agent->overdue)
            tell_sequencer(broker,
                           (struct errand){ERRAND_CLAIM, attempt_of(broker, worker), agent->batch});
    } else if (agent->phase == AGENT_WANTING && agent->founding == 0 &&
               worker->trainee.snapshots == 0) {
        agent->asked = true;
        agent->ticket = ++broker->async.tickets;
        tell_sequencer(
            broker, (struct errand){ERRAND_WANT, attempt_of(broker, worker), agent->rejected - 1,
                                    .idle = agent->idle || held_back, .leaving = agent->leaving});
    }
}

static void await_snapshot(const struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    agent->save.attempt = attempt_of(broker, worker);
    agent->save.step = agent->pull.oldest;
    agent->save.since_ms = broker->now_ms;
    agent->save.overdue = false;
    agent->save.leaving = agent->leaving;
    worker->trainee.snapshots++;
}

/* The state has come for a worker that is the last to leave, unless there was no memory for it. */
static void save_on_leaving(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct agent *agent = &worker->trainee.agent;
    uint64_t step = agent->pull.oldest;
    if (agent->pull.stripes.buffer != NULL && step > parting_saved_step(broker)) {
        struct save_id id = parting_save_id(plan->series, lineage_at(&plan->lineage, step));
        await_snapshot(broker, worker);
        pull_hand_over(broker, worker, (struct share_id){id, 0, 1});
        end_request(agent, AGENT_IDLE);
    }
    parting_let_go(broker, worker);
}

/* False while the last state has to wait for the disk. */
static bool begin_save(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct agent *agent = &worker->trainee.agent;
    uint64_t step = agent->pull.oldest;
    struct save_id id = {plan->series, plan->number, lineage_at(&plan->lineage, step)};
    bool parts = broker_coord_is_silent(broker) &&
                 (parting_holds_back(broker, worker) || !saves_are_due(plan, step));
    bool skipped = !parts && saves_decide_to_skip(broker, id);
    if (parts)
        id = parting_save_id(plan->series, id.state);
    if (skipped && step == plan->stop_at)
        return false;
    agent->age = agent->pull.age;
    if (skipped) {
        tell_sequencer(broker,
                       (struct errand){ERRAND_SAVED, attempt_of(broker, worker), .step = step});
    } else {
        await_snapshot(broker, worker);
    }
    pull_hand_over(broker, worker, (struct share_id){id, 0, !skipped});
    return true;
}

/* There was no memory for the state. The last one must be saved, so it is offered again. */
static void give_up_save(struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    uint64_t step = agent->pull.oldest;
    uint64_t age = agent->pull.age;
    pull_clear(&agent->pull);
    tell_sequencer(broker,
                   (struct errand){step == broker->plan->stop_at ? ERRAND_RELEASE : ERRAND_SAVED,
                                   attempt_of(broker, worker), .step = step});
    if (agent->phase == AGENT_PUSHING)
        on_commit(broker, worker, step, age);
    else
        agent->asked = false;
}

static void finish_pull(struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    if (agent->leaving) {
        save_on_leaving(broker, worker);
        return;
    }
    if (agent->pull.depth != DEPTH_CHANGES && agent->pull.stripes.buffer == NULL) {
        give_up_save(broker, worker);
        return;
    }

    if (agent->pull.depth != DEPTH_STATE)
        pull_hand_over(broker, worker, (struct share_id){0});
    else if (!begin_save(broker, worker))
        return;
    if (agent->phase == AGENT_PUSHING)
        give_verdict(broker, worker, true);
    else if (agent->granted)
        give_lease(broker, worker);
    else
        agent->asked = false;
    if (broker->head >= broker->plan->stop_at)
        report_soon(broker);
}

static void watch_deadlines(struct broker *broker, struct worker *worker)
{
    struct agent *agent = &worker->trainee.agent;
    uint64_t patience_ms = broker->guide->patience_ms;
    uint64_t pace_ms = worker->trainee.timesheet.pace_ms;
    uint64_t allowed_ms =
        pace_ms == 0 ? LENIENCE * patience_ms : max_u64(patience_ms, OWN_PACES * pace_ms);
    if (agent->phase == AGENT_WORKING && !agent->overdue &&
        broker_is_due(broker, agent->since_ms + allowed_ms)) {
        agent->overdue = true;
        tell_sequencer(broker, (struct errand){ERRAND_RELEASE, attempt_of(broker, worker)});
        report_note(broker, EVENT_WORKER_BENCHED, worker,
                    "%s has been in step %" PRIu64
                    " for %.1f seconds, so others may take that over",
                    worker->name, agent->batch, (double)allowed_ms / 1000);
    }
    if (agent->save.attempt.ticket != 0 && !agent->save.overdue &&
        broker_is_due(broker, agent->save.since_ms + LENIENCE * patience_ms))
        release_save(broker, agent);
}

void agent_advance(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct agent *agent = &worker->trainee.agent;
    if (!async_is_on(&broker->async))
        return;
    if (agent->replica.era != plan->serving.book.era ||
        !lineage_holds(&plan->lineage, agent->replica.newest))
        agent->replica = (struct replica){0};
    if (pull_is_complete(broker, &agent->pull))
        finish_pull(broker, worker);
    if (!agent->asked)
        ask(broker, worker);
    watch_deadlines(broker, worker);
}

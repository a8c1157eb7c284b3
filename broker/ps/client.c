#include "broker/ps/client.h"

#include <string.h>

#include "broker/checkpoint/exit_save.h"
#include "broker/checkpoint/save.h"
#include "broker/ps/pull.h"
#include "broker/ps/rpc.h"
#include "broker/ps/saver.h"
#include "broker/workers/session.h"
#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"

enum {
    /* A batch is overdue after the patience, or this many times what its worker usually takes. */
    OWN_PACES = 3,
    /* A worker pulls before a batch if its weights have used up more than this fraction of the
     * allowed staleness. */
    FRESH_FRACTION = 8,
};

static struct request_id request_of(const struct broker *broker, const struct worker *worker)
{
    return (struct request_id){broker->config.incarnation, worker->session.ps_client.ticket,
                               worker->index};
}

static void tell_sequencer(struct broker *broker, struct rpc rpc)
{
    if (ps_is_on(&broker->ps))
        rpc_send(broker, broker->ps.sequencer_peer_index, rpc);
}

static void end_request(struct ps_client *ps_client, enum ps_client_phase phase)
{
    pull_clear(&ps_client->pull);
    message_unref(ps_client->push);
    ps_client->push = NULL;
    ps_client->phase = phase;
    ps_client->granted = ps_client->overdue = ps_client->leaving = false;
}

void ps_client_on_fence(struct ps_client *ps_client)
{
    pull_clear(&ps_client->pull);
    ps_client->asked = ps_client->granted = false;
    ps_client->save.request.ticket = 0;
}

/* A push that is under way keeps its lease, which the sequencer ends with its verdict. */
static void withdraw_request(struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    bool pushed = ps_client->phase == PS_CLIENT_PUSHING && ps_client->pull.scope != SCOPE_STATE;
    ps_client->missed_verdict |= ps_client->phase == PS_CLIENT_PUSHING;
    if (ps_client->phase != PS_CLIENT_IDLE && !pushed)
        tell_sequencer(broker, (struct rpc){RPC_RELEASE, request_of(broker, worker)});
    end_request(ps_client, PS_CLIENT_IDLE);
}

static void release_save(struct broker *broker, struct ps_client *ps_client)
{
    if (ps_client->save.request.ticket != 0 && !ps_client->save.overdue)
        tell_sequencer(broker, (struct rpc){RPC_RELEASE, ps_client->save.request});
    ps_client->save.overdue = true;
}

void ps_client_abandon(struct broker *broker, struct worker *worker)
{
    withdraw_request(broker, worker);
    release_save(broker, &worker->session.ps_client);
}

bool ps_client_awaits_worker(const struct ps_client *ps_client)
{
    return ps_client->phase == PS_CLIENT_IDLE || ps_client->phase == PS_CLIENT_WORKING ||
           ps_client->initializing != 0;
}

static void on_want(struct broker *broker, struct worker *worker, struct want want)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    withdraw_request(broker, worker);
    ps_client->phase = PS_CLIENT_WANTING;
    ps_client->serial = want.serial;
    ps_client->idle = want.idle;
    ps_client->beyond_end = want.beyond_end;
    ps_client->asked = false;
}

void ps_client_begin_leaving(struct broker *broker, struct worker *worker)
{
    on_want(broker, worker, (struct want){.idle = true});
    worker->session.ps_client.leaving = true;
    broker_wake_now(broker);
}

void ps_client_end_leaving(struct broker *broker, struct worker *worker)
{
    if (worker->session.ps_client.leaving)
        withdraw_request(broker, worker);
}

static bool on_push(struct broker *broker, struct worker *worker, struct message *message)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    struct error error;
    if (ps_client->phase != PS_CLIENT_WORKING ||
        !update_fits(&message->push.update, &worker->session.hello->hello.spec, &error))
        return false;
    uint64_t took_ms = max_u64(1, broker->now_ms - ps_client->since_ms);
    ps_client->pace_ms = ps_client->pace_ms == 0 ? took_ms : (3 * ps_client->pace_ms + took_ms) / 4;
    ps_client->phase = PS_CLIENT_PUSHING;
    ps_client->serial = message->push.serial;
    ps_client->push = message_ref(message);
    ps_client->asked = false;
    return true;
}

static bool on_init_state(struct broker *broker, struct worker *worker,
                          const struct message *message)
{
    const struct plan *plan = broker->plan;
    struct ps_client *ps_client = &worker->session.ps_client;
    if (message->init_state.id.save.plan != ps_client->initializing)
        return true;
    ps_client->initializing = 0;
    if (!ps_is_on(&broker->ps) || message->init_state.id.save.plan != plan->number)
        return true;
    uint64_t size = scope_size(&broker->ps.striping, SCOPE_STATE);
    if (message->data.size != STRIPES * size ||
        !pending_batches_fit(&message->init_state.pending_batches, plan->base.step))
        return false;
    for (uint32_t stripe = 0; stripe < STRIPES; stripe++)
        EACH (node, plan, nodes)
            if ((shard_stripes(&node->shard) & stripe_bit(stripe)) != 0)
                rpc_send_payload(
                    broker, (uint32_t)(node - plan->nodes),
                    (struct rpc){RPC_STRIPE, .index = stripe, .scope = SCOPE_STATE,
                                 .pending_batches = message->init_state.pending_batches},
                    span_slice(message->data, stripe * size, size));
    ps_client->weights = (struct weights_version){plan->number, plan->base.step, plan->base};
    return true;
}

static void on_snapshot(struct broker *broker, struct ps_client *ps_client, struct share_id id)
{
    if (ps_client->save.request.ticket == 0 ||
        (id.save.plan != broker->plan->number && !is_exit_save(id.save)) ||
        id.save.state.step != ps_client->save.step)
        return;
    /* An exit save does not stand in for a save that is due, since only that one is retried on
     * failure. */
    tell_sequencer(broker, (struct rpc){ps_client->save.leaving ? RPC_RELEASE : RPC_SAVED,
                                        ps_client->save.request, .step = ps_client->save.step});
    ps_client->save.request.ticket = 0;
}

bool ps_client_ask_for_save(struct broker *broker, const struct worker *worker)
{
    if (ps_is_on(&broker->ps))
        tell_sequencer(broker, (struct rpc){RPC_EXIT_SAVE, request_of(broker, worker)});
    return ps_is_on(&broker->ps);
}

bool ps_client_on_message(struct broker *broker, struct worker *worker, struct message *message)
{
    if (message->type == MSG_WANT)
        on_want(broker, worker, message->want);
    if (message->type == MSG_LEAVE)
        (message->leave.away ? ps_client_abandon : ps_client_end_leaving)(broker, worker);
    if (message->type == MSG_SNAPSHOT)
        on_snapshot(broker, &worker->session.ps_client, message->snapshot);
    if (message->type == MSG_NO_SNAPSHOT)
        on_snapshot(broker, &worker->session.ps_client, message->no_snapshot.id);
    if (message->type == MSG_INIT_STATE && worker->session.admitted)
        return on_init_state(broker, worker, message);
    return message->type != MSG_PUSH || on_push(broker, worker, message);
}

static void give_verdict(struct broker *broker, struct worker *worker, bool counted)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    const struct push *push = &ps_client->push->push;
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_VERDICT,
                                  .verdict = {ps_client->serial, counted, ps_client->staleness}});
    ps_client->was_rejected = !counted;
    ps_client->rejected_batch = ps_client->batch;
    broker->ps.recomputed += !counted;
    if (counted)
        session_on_commit(
            broker, worker, ps_client->batch,
            (struct progress){lineage_at(&broker->plan->lineage, ps_client->weights.oldest),
                              push->loss, push->lr, .epoch = push->epoch});
    end_request(ps_client, PS_CLIENT_IDLE);
}

static void give_lease(struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_LEASE, .lease = {ps_client->serial, ps_client->batch,
                                                       broker->plan->passes}});
    end_request(ps_client, PS_CLIENT_WORKING);
    ps_client->missed_verdict = false;
    ps_client->since_ms = broker->now_ms;
}

static void on_lease(struct broker *broker, struct worker *worker, const struct rpc *lease)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    ps_client->granted = true;
    ps_client->batch = lease->batch;
    if (ps_client->weights.init_plan != 0 && !ps_client->missed_verdict &&
        lease->step <= ps_client->weights.oldest + broker->last_reply->staleness / FRESH_FRACTION)
        give_lease(broker, worker);
    else
        pull_begin(broker, worker, lease->step);
}

static void on_commit(struct broker *broker, struct worker *worker, uint64_t step,
                      uint64_t staleness)
{
    worker->session.ps_client.granted = true;
    worker->session.ps_client.staleness = staleness;
    pull_begin(broker, worker, step);
}

static bool is_answer_to_pull(const struct rpc *rpc)
{
    return rpc->request.ticket != 0 && (rpc->kind == RPC_STRIPE || rpc->kind == RPC_PULLED);
}

void ps_client_take(struct broker *broker, const struct incoming_rpc *incoming)
{
    const struct rpc *rpc = incoming->rpc;
    if (rpc->request.origin != broker->config.incarnation ||
        rpc->request.worker >= broker->workers_count)
        return;
    struct worker *worker = &broker->workers[rpc->request.worker];
    struct ps_client *ps_client = &worker->session.ps_client;
    bool awaited = rpc->request.ticket == ps_client->ticket && ps_client->asked &&
                   !ps_client->granted &&
                   (ps_client->phase == PS_CLIENT_WANTING || ps_client->phase == PS_CLIENT_PUSHING);
    bool for_save = rpc->scope == SCOPE_STATE;
    if (is_answer_to_pull(rpc) &&
        (for_save ? awaited : rpc->request.ticket == ps_client->pull.ticket))
        pull_take(broker, &ps_client->pull, incoming);
    else if (rpc->kind == RPC_PULLED && for_save)
        tell_sequencer(broker, (struct rpc){RPC_RELEASE, rpc->request});
    if (!awaited || for_save || incoming->peer_index != broker->ps.sequencer_peer_index)
        return;
    if (rpc->kind == RPC_LEASE && ps_client->phase == PS_CLIENT_WANTING)
        on_lease(broker, worker, rpc);
    if (rpc->kind == RPC_COMMIT && ps_client->phase == PS_CLIENT_PUSHING)
        on_commit(broker, worker, rpc->step, rpc->staleness);
    if (rpc->kind == RPC_REJECT && ps_client->phase == PS_CLIENT_PUSHING)
        give_verdict(broker, worker, false);
}

/* Returns a reference to the rows that lie in these stripes. */
static struct span select_rows(struct ps_state *ps, struct span rows, uint64_t stripes)
{
    struct span chosen;
    struct error error;
    if (stripes == ALL_STRIPES || rows.size == 0)
        return span_ref(rows);
    if (!pool_take(&ps->inbound, rows.size, &chosen, &error))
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

static void push_to(struct broker *broker, const struct worker *worker, uint32_t peer_index)
{
    const struct ps_client *ps_client = &worker->session.ps_client;
    const struct plan_shard *shard = &broker->plan->nodes[peer_index].shard;
    const struct message *push = ps_client->push;
    struct extent primary = striping_extent(&broker->ps.striping, shard->primary);
    struct extent backup = striping_extent(&broker->ps.striping, shard->backup);
    struct span sections[PUSH_SECTIONS] = {
        span_slice(push->data, primary.offset, primary.size),
        span_slice(push->data, backup.offset, backup.size),
        select_rows(&broker->ps, push->rows, shard_stripes(shard))};
    struct request_id request = request_of(broker, worker);
    rpc_send(broker, peer_index,
             (struct rpc){RPC_PUSH, request, ps_client->batch, .since = ps_client->weights.oldest,
                          .size = sections[SECTION_ROWS].size, .update = push->push.update});
    for (uint32_t section = 0; push->push.update.actions_count > 0 && section < PUSH_SECTIONS;
         section++)
        if (sections[section].size > 0)
            rpc_send_payload(broker, peer_index,
                             (struct rpc){RPC_GRADIENT, request, .index = section},
                             sections[section]);
    span_drop(&sections[SECTION_ROWS]);
}

static bool push_is_whole(const struct striping *striping, const struct message *push)
{
    return push->push.update.actions_count == 0 ||
           (push->data.size >= striping->flat_size && push->rows.size <= striping->all_rows_size);
}

/* The previous plan may have committed this push without our hearing, so the commit log is checked
 * first. */
static void send_push(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct ps_client *ps_client = &worker->session.ps_client;
    const struct commit *committed =
        commit_log_find_last(&plan->servers_plan.commit_log, request_of(broker, worker));
    if (committed != NULL && !broker->ps.server.open)
        return;
    ps_client->asked = true;
    if (committed != NULL) {
        on_commit(broker, worker, plan->base.step, committed->staleness);
    } else if (ps_client->weights.init_plan == 0 ||
               !push_is_whole(&broker->ps.striping, ps_client->push)) {
        tell_sequencer(broker, (struct rpc){RPC_RELEASE, request_of(broker, worker)});
        give_verdict(broker, worker, false);
    } else {
        if (!broker->ps.server.open)
            tell_sequencer(broker,
                           (struct rpc){RPC_CLAIM, request_of(broker, worker), ps_client->batch});
        EACH (node, plan, nodes)
            if (shard_stripes(&node->shard) != 0)
                push_to(broker, worker, (uint32_t)(node - plan->nodes));
    }
}

static void send_request(struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    /* Where a job stops must not depend on how soon the coordinator hears of it. */
    bool held_back = worker->session.stop.at != 0 && !broker->plan->stopping;
    /* It would be given the same batch again. */
    held_back |= ps_client->beyond_end && broker->plan->stop_at > worker->session.length;
    held_back |= exit_save_holds_back(broker, worker) || worker->process.only_saves;
    if (ps_client->phase == PS_CLIENT_PUSHING) {
        send_push(broker, worker);
    } else if (ps_client->phase == PS_CLIENT_WORKING) {
        ps_client->asked = true;
        if (ps_client->weights.init_plan != 0 && !ps_client->overdue)
            tell_sequencer(broker,
                           (struct rpc){RPC_CLAIM, request_of(broker, worker), ps_client->batch});
    } else if (ps_client->phase == PS_CLIENT_WANTING && ps_client->initializing == 0 &&
               worker->session.saves.snapshots == 0) {
        ps_client->asked = true;
        ps_client->ticket = ++broker->ps.tickets;
        tell_sequencer(broker,
                       (struct rpc){RPC_WANT, request_of(broker, worker),
                                    ps_client->was_rejected ? ps_client->rejected_batch : NEVER,
                                    .idle = ps_client->idle || held_back,
                                    .leaving = ps_client->leaving});
    }
}

static void await_snapshot(const struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    ps_client->save.request = request_of(broker, worker);
    ps_client->save.step = ps_client->pull.oldest;
    ps_client->save.since_ms = broker->now_ms;
    ps_client->save.overdue = false;
    ps_client->save.leaving = ps_client->leaving;
    saves_expect_snapshot(worker);
}

/* Has the last worker to leave save the state that has been pulled, unless there was no memory for
 * it. */
static void save_on_leaving(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct ps_client *ps_client = &worker->session.ps_client;
    uint64_t step = ps_client->pull.oldest;
    if (ps_client->pull.stripes.whole.buffer != NULL && step > locally_saved_step(broker)) {
        struct save_id id = exit_save_id(plan->run_id, lineage_at(&plan->lineage, step));
        await_snapshot(broker, worker);
        pull_deliver(broker, worker, (struct share_id){id, 0, 1});
        end_request(ps_client, PS_CLIENT_IDLE);
    }
    saver_release(broker, worker);
}

/* Returns false while the job's last state has to wait for the disk. */
static bool begin_save(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct ps_client *ps_client = &worker->session.ps_client;
    uint64_t step = ps_client->pull.oldest;
    struct save_id id = {plan->run_id, plan->number, lineage_at(&plan->lineage, step)};
    bool on_exit = broker_coord_is_silent(broker) &&
                   (exit_save_holds_back(broker, worker) || !saves_are_due(plan, step));
    bool skipped = !on_exit && saves_decide_to_skip(broker, id);
    if (on_exit)
        id = exit_save_id(plan->run_id, id.state);
    if (skipped && step == plan->stop_at)
        return false;
    ps_client->staleness = ps_client->pull.staleness;
    if (skipped) {
        tell_sequencer(broker, (struct rpc){RPC_SAVED, request_of(broker, worker), .step = step});
    } else {
        await_snapshot(broker, worker);
    }
    pull_deliver(broker, worker, (struct share_id){id, 0, !skipped});
    return true;
}

/* There was no memory for the state, so the save is skipped. The job's last state must be saved, so
 * the sequencer offers that one again. */
static void give_up_save(struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    uint64_t step = ps_client->pull.oldest;
    uint64_t staleness = ps_client->pull.staleness;
    pull_clear(&ps_client->pull);
    tell_sequencer(broker, (struct rpc){step == broker->plan->stop_at ? RPC_RELEASE : RPC_SAVED,
                                        request_of(broker, worker), .step = step});
    if (ps_client->phase == PS_CLIENT_PUSHING)
        on_commit(broker, worker, step, staleness);
    else
        ps_client->asked = false;
}

static void finish_pull(struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    if (ps_client->leaving) {
        save_on_leaving(broker, worker);
        return;
    }
    if (ps_client->pull.scope != SCOPE_CHANGES && ps_client->pull.stripes.whole.buffer == NULL) {
        give_up_save(broker, worker);
        return;
    }

    if (ps_client->pull.scope != SCOPE_STATE)
        pull_deliver(broker, worker, (struct share_id){0});
    else if (!begin_save(broker, worker))
        return;
    if (ps_client->phase == PS_CLIENT_PUSHING)
        give_verdict(broker, worker, true);
    else if (ps_client->granted)
        give_lease(broker, worker);
    else
        ps_client->asked = false;
    if (broker->head >= broker->plan->stop_at)
        heartbeat_soon(broker);
}

static void watch_deadlines(struct broker *broker, struct worker *worker)
{
    struct ps_client *ps_client = &worker->session.ps_client;
    uint64_t patience_ms = broker->last_reply->patience_ms;
    uint64_t pace_ms = ps_client->pace_ms;
    uint64_t allowed_ms =
        pace_ms == 0 ? LENIENCE * patience_ms : max_u64(patience_ms, OWN_PACES * pace_ms);
    if (ps_client->phase == PS_CLIENT_WORKING && !ps_client->overdue &&
        broker_is_due(broker, ps_client->since_ms + allowed_ms)) {
        ps_client->overdue = true;
        tell_sequencer(broker, (struct rpc){RPC_RELEASE, request_of(broker, worker)});
        broker_add_event(broker, EVENT_WORKER_BENCHED, worker,
                         "%s has been in step %" PRIu64
                         " for %.1f seconds, so others may take that over",
                         worker->name, ps_client->batch, (double)allowed_ms / 1000);
    }
    if (ps_client->save.request.ticket != 0 && !ps_client->save.overdue &&
        broker_is_due(broker, ps_client->save.since_ms + LENIENCE * patience_ms))
        release_save(broker, ps_client);
}

void ps_client_advance(struct broker *broker, struct worker *worker)
{
    const struct plan *plan = broker->plan;
    struct ps_client *ps_client = &worker->session.ps_client;
    if (!ps_is_on(&broker->ps))
        return;
    if (ps_client->weights.init_plan != plan->servers_plan.commit_log.init_plan ||
        !lineage_contains(&plan->lineage, ps_client->weights.newest))
        ps_client->weights = (struct weights_version){0};
    if (pull_is_complete(broker, &ps_client->pull))
        finish_pull(broker, worker);
    if (!ps_client->asked)
        send_request(broker, worker);
    watch_deadlines(broker, worker);
}

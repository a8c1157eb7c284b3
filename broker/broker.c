/* Routing events, and following the coordinator through freezes and plans. */
#include <math.h>
#include <stdlib.h>
#include <utlist.h>

#include "broker/core.h"
#include "common/util/xalloc.h"

#define MAX_NEWER_BYTES (256 * MIB)

enum {
    TRIM_MS = 5000,
    REDIAL_MS = 5000,
    /* How long a drain waits to be dismissed, and an ended job for a coordinator that has gone. */
    DRAIN_MS = 60000,
    FAREWELL_MS = 10000,
    NEWER_MESSAGE_COST = 16 * 1024,
};

static const struct heartbeat_reply no_heartbeat_reply;
static const struct plan no_plan;

struct broker *broker_new(const struct broker_config *config, struct outbox *outbox)
{
    struct broker *broker = xcalloc(1, sizeof *broker);
    broker->config = *config;
    broker->outbox = outbox;
    broker->result_log.usual_bytes = config->log_bytes;
    broker->results.shared = config->shared_memory;
    broker->states = (struct pool){
        .shared = config->shared_memory, .lazy = true, .available = config->memory_available};
    broker->storages[STORAGE_SHARED].kind = STORAGE_SHARED;
    broker->last_reply = &no_heartbeat_reply;
    broker->plan = &no_plan;
    broker->links = (struct links){
        .outbox = outbox, .self.sender = config->incarnation, .node_window = config->window};
    broker->relayed = broker->links;
    broker->relayed.relayed = true;
    broker->progress = (struct progress){.loss = NAN, .lr = NAN};
    broker->leave_at_ms = NEVER;
    broker->metric_batch.gathered = NO_METRICS;
    broker->generation.first_failure_at_ms = NEVER;
    broker->name_taken_since_ms = NEVER;
    broker->heard_at_ms = NEVER;
    for (uint32_t i = 0; i < config->workers; i++)
        *APPEND(broker, workers) = (struct worker){
            .name = xformat("%s.%u", config->name, i), .index = i, .backoff.step = NEVER};
    return broker;
}

void broker_free(struct broker *broker)
{
    EACH (worker, broker, workers)
        world_detach(broker, worker);
    generation_clear(broker);
    rpc_clear(broker);
    EACH (worker, broker, workers) {
        ps_client_abandon(broker, worker);
        message_unref(worker->session.hello);
        message_unref(worker->withheld);
        map_proxy_forget(worker);
        free(worker->process.error);
        free(worker->process.late_error);
        free(worker->name);
    }
    free(broker->workers);
    forget_acked_events(broker, NEVER);
    comm_free(broker->steps);
    nccl_step_forget(&broker->nccl_comm);
    result_log_clear(&broker->result_log);
    series_clear(&broker->metric_batch.sent);
    series_clear(&broker->metric_batch.gathered);
    free(broker->timeline.intervals);
    state_copy_clear(&broker->copy);
    catch_up_clear(&broker->catch_up);
    shares_clear(&broker->saves);
    transfer_reset(&broker->copy_tasks.transfer);
    storage_clear(&broker->storages[STORAGE_NODE]);
    storage_clear(&broker->storages[STORAGE_SHARED]);
    messages_clear(&broker->from_newer_plans);
    transfers_clear(broker);
    fingerprints_clear(broker);
    message_unref(broker->admitted_hello);
    free(broker->saves.problem);
    free(broker->copy_problem);
    free(broker->mark.path);
    links_clear(&broker->links);
    message_unref(broker->reply_message);
    message_unref(broker->plan_message);
    pool_clear(&broker->results);
    pool_clear(&broker->scratch);
    pool_clear(&broker->states);
    free(broker);
}

struct launch broker_launch(const struct broker *broker, uint32_t worker)
{
    return (struct launch){.threads = broker->last_reply->threads,
                           .ranking = broker->ranking,
                           .rank_table = generation_rank_table(broker),
                           .restarts = broker->generation.number +
                                       broker->workers[worker].process.starts_in_generation - 1,
                           .max_restarts = broker->last_reply->max_restarts,
                           .job_id = broker->links.self.job_id,
                           .async = broker->last_reply->async};
}

bool broker_is_due(struct broker *broker, uint64_t at_ms)
{
    if (at_ms > broker->now_ms)
        broker->wake_at_ms = min_u64(broker->wake_at_ms, at_ms);
    return at_ms <= broker->now_ms;
}

bool broker_is_fenced(const struct broker *broker)
{
    return broker->fenced > broker->plan->number;
}

bool broker_coord_is_silent(const struct broker *broker)
{
    return broker->wrong_job ||
           (broker->heard_at_ms != NEVER && broker->now_ms - broker->heard_at_ms >= SILENCE_MS);
}

bool broker_is_excluded(const struct broker *broker)
{
    const struct plan_node *node = plan_find_node(broker->plan, broker->config.incarnation);
    return node != NULL && node->excluded;
}

void broker_fail(struct broker *broker, const char *reason)
{
    if (!broker->failed)
        outbox_do(broker->outbox, DO_SAY, 0, reason);
    broker->failed = true;
    broker->leave_at_ms = 0;
}

void broker_tell(struct broker *broker, const struct worker *worker, enum channel_role role,
                 const struct message *message)
{
    outbox_send(broker->outbox, TO_WORKER, worker_channel(worker->index, role), message);
}

struct comm_resources broker_comm_resources(struct broker *broker)
{
    return (struct comm_resources){&broker->links,
                                   &broker->results,
                                   &broker->scratch,
                                   broker->config.reducer,
                                   broker->last_reply->wire_bf16,
                                   broker->config.largest_chunk};
}

const struct plan_worker *broker_planned(const struct broker *broker, const struct worker *worker)
{
    const struct plan_node *node = plan_find_node(broker->plan, broker->config.incarnation);
    if (node == NULL || !worker->session.admitted ||
        node->workers[worker->index].start != worker->start)
        return NULL;
    return &node->workers[worker->index];
}

static struct comm *steps_by_id(const struct broker *broker, uint64_t id)
{
    if (id == STEP_COMM(broker->plan->number))
        return broker->steps;
    return NULL;
}

static void keep_for_newer_plan(struct broker *broker, struct message *message)
{
    /* Beyond the bound it is simply lost, and so sent again. */
    if (broker->newer_bytes > MAX_NEWER_BYTES)
        return;
    broker->newer_bytes += NEWER_MESSAGE_COST + message->data.size;
    message_ref(message);
    DL_APPEND(broker->from_newer_plans, message);
}

static void on_peer_message(struct broker *broker, struct message *message)
{
    const struct envelope *envelope = &message->envelope;
    struct link *link = links_find(&broker->links, envelope->sender);
    if (envelope->job_id != broker->links.self.job_id)
        return;
    if (link != NULL)
        link_hear(link, envelope, broker->now_ms);
    if (envelope->plan > broker->plan->number) {
        keep_for_newer_plan(broker, message);
        return;
    }
    if (link == NULL)
        return;
    transfers_on_message(broker, &broker->links, link, message);
    if (envelope->plan < broker->plan->number)
        return;
    if (links_receive(&broker->links, link, message)) {
        if (broker->steps != NULL)
            comm_rewind(broker->steps, link->peer);
        world_rewind(broker, link->peer);
        messenger_rewind(&broker->async.messenger, link->peer);
    }
    bool is_chunk = message->type == MSG_PART || message->type == MSG_SUM;
    struct comm *steps = is_chunk ? steps_by_id(broker, message->part.comm) : NULL;
    if (steps != NULL)
        comm_receive(steps, message);
    else if (message->type == MSG_PACKET && message->packet.world == 0)
        messenger_receive(&broker->async.messenger, message, broker->now_ms);
    else if (is_chunk || message->type == MSG_PACKET)
        world_on_peer_message(broker, message);
}

static void on_peer_bytes(struct broker *broker, uint64_t peer)
{
    struct link *link = links_find(&broker->links, peer);
    if (link != NULL)
        link_hear(link, NULL, broker->now_ms);
}

/* No sum outlives its plan. */
static void fence(struct broker *broker, uint32_t number)
{
    broker->fenced = number;
    comm_free(broker->steps);
    broker->steps = NULL;
    nccl_step_forget(&broker->nccl_comm);
    rpc_on_fence(broker);
    heartbeat_soon(broker);
}

static void on_plan(struct broker *broker, struct message *message)
{
    const struct plan *plan = &message->plan;
    const struct plan_node *self = plan_find_node(plan, broker->config.incarnation);
    /* A plan rests on what we said when we froze for it. */
    if (plan->number != broker->fenced || !broker_is_fenced(broker) || !plan_is_valid(plan) ||
        self == NULL || self->workers_count != broker->workers_count)
        return;
    links_follow(&broker->links, plan, broker->now_ms);
    message_unref(broker->plan_message);
    broker->plan_message = message_ref(message);
    broker->plan = plan;
    broker->plan_is_foreign = false;
    broker->wants_stop |= plan->stopping;
    if (plan->asked_stop_at != 0)
        broker->stop_at = plan->asked_stop_at;
    metrics_on_plan(broker);
    steps_on_plan(broker);
    catch_up_on_plan(broker);
    timeline_on_plan(broker);
    rpc_on_plan(broker);
    EACH (link, &broker->links, items)
        world_rewind(broker, link->peer);
    heartbeat_soon(broker);

    struct message *kept = broker->from_newer_plans;
    broker->from_newer_plans = NULL;
    broker->newer_bytes = 0;
    while (kept != NULL) {
        struct message *first = kept;
        DL_DELETE(kept, first);
        on_peer_message(broker, first);
        message_unref(first);
    }
}

static void on_drain(struct broker *broker)
{
    bool nothing_to_hand_on =
        broker->draining || broker->plan->base.plan == 0 || job_has_ended(broker->plan->outcome);
    broker->leave_at_ms =
        min_u64(broker->leave_at_ms, nothing_to_hand_on ? 0 : broker->now_ms + DRAIN_MS);
    if (!nothing_to_hand_on)
        outbox_do(broker->outbox, DO_SAY, 0,
                  "leaving once its work has been handed on, or in a minute; a second signal does "
                  "not wait");
    broker->draining = true;
    heartbeat_soon(broker);
}

uint64_t broker_peer_token(const struct broker *broker, uint64_t incarnation)
{
    const struct plan_node *node = plan_find_node(broker->plan, incarnation);
    return node == NULL ? 0 : node->token;
}

static void on_name_taken(struct broker *broker)
{
    /* The other node may have died a moment ago, which the coordinator will soon see. */
    broker->name_taken_since_ms = min_u64(broker->name_taken_since_ms, broker->now_ms);
    if (broker->now_ms - broker->name_taken_since_ms > SILENCE_MS + 10 * HEARTBEAT_MS)
        broker_fail(broker, "the job has another node of this name; choose one with --name, or "
                            "share one --pool");
}

static void on_heartbeat_reply(struct broker *broker, struct message *message)
{
    const struct heartbeat_reply *heartbeat_reply = &message->heartbeat_reply;
    if (heartbeat_reply->full) {
        struct strbuf text;
        strbuf_set(&text,
                   "the job has %d nodes, which is the most; put more workers on each instead",
                   MAX_NODES);
        broker_fail(broker, text.text);
        return;
    }
    if (heartbeat_reply->name_taken) {
        on_name_taken(broker);
        return;
    }
    if (heartbeat_reply->answers < broker->last_reply->answers)
        return;
    bool new_coordinator = heartbeat_reply->coordinator != broker->last_reply->coordinator;
    message_unref(broker->reply_message);
    broker->reply_message = message_ref(message);
    broker->last_reply = heartbeat_reply;
    broker->keep_digest = codec_digest(&keep_schema, &heartbeat_reply->keep);
    broker->name_taken_since_ms = NEVER;
    generation_on_heartbeat_reply(broker, message);
    forget_acked_events(broker, heartbeat_reply->events_acked);
    heartbeat_on_answer(broker, heartbeat_reply->answers);
    fingerprints_on_reply(broker, new_coordinator);
    if (heartbeat_reply->fence > broker->fenced)
        fence(broker, heartbeat_reply->fence);
    if (heartbeat_reply->drain && !broker->draining)
        on_drain(broker);
    if (heartbeat_reply->dismissed)
        broker->leave_at_ms = 0;
}

static void describe_job(struct broker *broker)
{
    struct running_job job = {*broker->plan,
                              broker->plan->serving.spec,
                              broker->last_reply->keep,
                              broker->last_reply->threads,
                              broker->last_reply->resumed_from,
                              broker->plan->base.plan != 0 || broker_has_fixed_ranks(broker)};
    if (broker->admitted_hello != NULL)
        job.spec = broker->admitted_hello->hello.spec;
    broker_tell_coord(broker, &(struct message){MSG_JOB, .job = job});
}

/* A node that has had no part in a job yet takes up the coordinator's. Any other saves and leaves,
 * unless the coordinator has no job, and will take up this one. */
static void on_other_job(struct broker *broker, uint64_t job_id, bool dismissed)
{
    if (broker->plan->base.plan == 0 && broker->head == 0 && !broker_has_fixed_ranks(broker)) {
        broker->plan_is_foreign = true;
        message_unref(broker->admitted_hello);
        broker->admitted_hello = NULL;
        broker->links.self.job_id = job_id;
        EACH (worker, broker, workers)
            if (worker->session.admitted)
                supervisor_restart(broker, worker);
    } else if (dismissed && !broker->wrong_job) {
        outbox_do(
            broker->outbox, DO_SAY, 0,
            "the coordinator runs another job, so this node saves its state and leaves; start "
            "its own coordinator to go on from there, or give it another --dir to join this one");
        broker->wrong_job = broker->draining = broker->failed = true;
        broker->leave_at_ms = min_u64(broker->leave_at_ms, broker->now_ms + DRAIN_MS);
    }
}

static void on_coord_message(struct broker *broker, struct message *message)
{
    if (message->type == MSG_ASK_JOB) {
        describe_job(broker);
        heartbeat_soon(broker);
        return;
    }
    if (broker->links.self.job_id == 0)
        broker->links.self.job_id = message->envelope.job_id;
    if (message->envelope.job_id != broker->links.self.job_id) {
        if (message->type == MSG_HEARTBEAT_REPLY &&
            message->heartbeat_reply.other_job_than == broker->links.self.job_id)
            on_other_job(broker, message->envelope.job_id, message->heartbeat_reply.dismissed);
        return;
    }
    /* The coordinator does not count on a node that has said that it cannot hear. */
    if (message->type == MSG_PROBE || broker->now_ms - broker->heard_at_ms >= SILENCE_MS)
        heartbeat_soon(broker);
    broker->heard_at_ms = broker->now_ms;
    broker->said_waiting = false;
    if (message->type == MSG_MAP_ANSWER)
        map_proxy_on_answer(broker, message);
    if (message->type == MSG_HEARTBEAT_REPLY)
        on_heartbeat_reply(broker, message);
    if (message->type == MSG_PLAN)
        on_plan(broker, message);
    if (message->type == MSG_SECURE)
        exit_save_on_verdict(broker, &message->secure);
    if (message->type == MSG_REFUSAL)
        steps_on_refusal(broker, &message->refusal);
    if (message->type == MSG_WRITE_MANIFEST || message->type == MSG_ASK_MANIFEST)
        storage_pass_on(broker, message);
}

static void on_worker_event(struct broker *broker, const struct broker_event *event)
{
    struct worker *worker = &broker->workers[event->worker];
    bool job = event->role == CHANNEL_JOB;
    worker->usage.heard_at_ms = broker->now_ms;
    if (event->kind == ON_WORKER_MESSAGE && job)
        steps_on_message(broker, worker, event->message);
    if (event->kind == ON_WORKER_MESSAGE && !job)
        world_on_worker_message(broker, worker, event->message);
    if (event->kind == ON_CHANNEL_CLOSED)
        (job ? steps_detach : world_detach)(broker, worker);
    if (event->kind == ON_WORKER_EXITED) {
        exit_save_settle_withheld(broker, worker, event->exit == EXIT_CLEAN);
        supervisor_on_exit(broker, worker, event);
    }
    if (event->kind == ON_WORKER_STARTED) {
        worker->process.pid = event->pid;
        heartbeat_soon(broker);
    }
}

static void watch_coordinator(struct broker *broker)
{
    broker->heard_at_ms = min_u64(broker->heard_at_ms, broker->now_ms);
    if (broker->now_ms - broker->heard_at_ms < SILENCE_MS)
        return;
    if (!broker->said_waiting && !broker->config.archive)
        outbox_do(broker->outbox, DO_SAY, 0,
                  broker->reply_message == NULL
                      ? "waiting for the coordinator to appear"
                      : "the coordinator is silent; steps go on, and faults wait for its return");
    broker->said_waiting = true;
    if (broker->now_ms >= broker->redial_at_ms) {
        outbox_do(broker->outbox, DO_REDIAL, 0, NULL);
        broker->redial_at_ms = broker->now_ms + REDIAL_MS;
    }
}

/* Unless it is dismissed, a node can count only on others that a coordinator still watches. */
static bool takes_work_along(const struct broker *broker)
{
    bool others_have_state = false;
    EACH (node, broker->plan, nodes)
        others_have_state |= node->has_state && node->incarnation != broker->config.incarnation;
    return broker->draining && !broker->last_reply->dismissed &&
           !job_has_ended(broker->plan->outcome) && !exit_save_is_safe(broker) &&
           (!others_have_state || broker_coord_is_silent(broker));
}

static void exit_when_done(struct broker *broker)
{
    if (broker->wrong_job && exit_save_is_safe(broker))
        broker->leave_at_ms = 0;
    if (!generation_is_idle(broker))
        return;
    bool abandoned =
        job_has_ended(broker->plan->outcome) && broker->now_ms - broker->heard_at_ms > FAREWELL_MS;
    if (!abandoned && broker->now_ms < broker->leave_at_ms)
        return;
    bool loses_work = takes_work_along(broker);
    if (broker->draining && !broker->last_reply->dismissed && broker->head > 0 &&
        !job_has_ended(broker->plan->outcome))
        outbox_do(
            broker->outbox, DO_SAY, 0,
            exit_save_is_safe(broker)
                ? "left without handing its work on; its folder has a checkpoint of its last "
                  "step, which its job takes up when the node returns with the same --dir"
                : "left without handing its work on; if no other node has the state, the job goes "
                  "back to its last checkpoint");
    broker->exited = true;
    heartbeat_send(broker);
    bool job_failed = broker->plan->outcome == JOB_FAILED;
    outbox_do(broker->outbox, DO_EXIT, job_failed || broker->failed || loses_work ? EXIT_FAILED : 0,
              job_failed ? broker->plan->reason : NULL);
}

static void advance(struct broker *broker)
{
    supervisor_advance(broker);
    saves_advance(broker);
    nccl_comm_advance(broker);
    /* Before the steps, which would take all the room that a link has. */
    transfers_advance(broker);
    steps_advance(broker);
    exit_save_advance(broker);
    catch_up_advance(broker);
    donor_advance(broker);
    replicate_advance(broker);
    shares_advance(broker);
    storage_advance(broker, &broker->storages[STORAGE_NODE]);
    storage_advance(broker, &broker->storages[STORAGE_SHARED]);
    world_advance(broker);
    rpc_advance(broker);
    timeline_observe(broker);
    broker->wake_at_ms = min_u64(broker->wake_at_ms, links_advance(&broker->links, broker->now_ms));
    broker->wake_at_ms =
        min_u64(broker->wake_at_ms, links_advance(&broker->relayed, broker->now_ms));
    if (broker->now_ms >= broker->trim_at_ms) {
        pool_trim(&broker->results);
        pool_trim(&broker->scratch);
        pool_trim(&broker->states);
        pool_trim(&broker->async.inbound);
        pool_trim(&broker->async.lent);
        world_trim(broker);
        broker->trim_at_ms = broker->now_ms + TRIM_MS;
    }
    watch_coordinator(broker);
    exit_when_done(broker);
    if (!broker->exited && broker->now_ms >= broker->heartbeat_at_ms)
        heartbeat_send(broker);
}

/* If we were frozen ourselves, the silence of workers and peers was ours. */
static void discount_absence(struct broker *broker, uint64_t now_ms)
{
    uint64_t absence_ms = now_ms - broker->now_ms;
    if (absence_ms < 2 * (uint64_t)HEARTBEAT_MS)
        return;
    EACH (worker, broker, workers) {
        worker->session.timers.quiet_since_ms += absence_ms;
        worker->session.timers.assigned_at_ms += absence_ms;
        worker->session.nccl_rank.aborting_since_ms += absence_ms;
        worker->session.ps_client.since_ms += absence_ms;
        worker->session.ps_client.save.since_ms += absence_ms;
        worker->group_session.orphaned_at_ms += absence_ms;
    }
    broker->nccl_comm.since_ms += absence_ms;
    EACH (link, &broker->links, items)
        link->heard_at_ms += absence_ms;
    EACH (link, &broker->relayed, items)
        link->heard_at_ms += absence_ms;
    for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
        broker->storages[kind].busy_since_ms += absence_ms;
    broker->copy_tasks.failing_since_ms = 0;
    if (broker->heard_at_ms != NEVER)
        broker->heard_at_ms += absence_ms;
}

uint64_t broker_step(struct broker *broker, const struct broker_event *event)
{
    if (broker->exited)
        return NEVER;
    discount_absence(broker, event->now_ms);
    broker->now_ms = event->now_ms;
    broker->now_us = event->now_ms * 1000 + event->and_us;
    broker->links.self.at_us = broker->relayed.self.at_us = (int64_t)broker->now_us;
    broker->wake_at_ms = NEVER;
    switch (event->kind) {
    case ON_TIME:
        break;
    case ON_COORD_MESSAGE:
        if (event->message->envelope.to != 0)
            transfers_on_relayed(broker, event->message);
        else
            on_coord_message(broker, event->message);
        break;
    case ON_PEER_BYTES:
        on_peer_bytes(broker, event->peer);
        break;
    case ON_PEER_MESSAGE:
        links_time_arrival(&broker->links, event->message);
        on_peer_message(broker, event->message);
        break;
    case ON_WORKER_MESSAGE:
    case ON_CHANNEL_CLOSED:
    case ON_WORKER_STARTED:
    case ON_WORKER_EXITED:
        on_worker_event(broker, event);
        timeline_observe(broker);
        break;
    case ON_SERVICE_MESSAGE:
    case ON_SERVICE_STARTED:
    case ON_SERVICE_EXITED:
        storage_on_event(broker, event);
        break;
    case ON_MASTER_USED:
        generation_fix_ranks(broker);
        break;
    case ON_DRAIN:
        /* A signal to the whole machine must leave the archive there for the last save. */
        if (!broker->config.archive)
            on_drain(broker);
        break;
    }
    advance(broker);
    if (broker->outbox->out_of_memory)
        out_of_memory();
    return min_u64(broker->wake_at_ms, broker->heartbeat_at_ms);
}

/* Dispatch: which module handles each event and message, and in which order the modules then
 * act. */
#include "broker/broker.h"

#include <math.h>
#include <stdlib.h>
#include <utlist.h>

#include "broker/checkpoint/exit_save.h"
#include "broker/checkpoint/fingerprints.h"
#include "broker/checkpoint/save.h"
#include "broker/checkpoint/share_cache.h"
#include "broker/checkpoint/storage.h"
#include "broker/collective/mode.h"
#include "broker/collective/world.h"
#include "broker/context.h"
#include "broker/coord_contact.h"
#include "broker/lifecycle.h"
#include "broker/monitor/heartbeat.h"
#include "broker/monitor/timeline.h"
#include "broker/ps/mode.h"
#include "broker/ps/rpc.h"
#include "broker/ps/saver.h"
#include "broker/replica/catch_up.h"
#include "broker/replica/copy_tasks.h"
#include "broker/replica/donor.h"
#include "broker/replica/objects.h"
#include "broker/replica/readiness.h"
#include "broker/replica/replica.h"
#include "broker/replica/transfer_routing.h"
#include "broker/sync/merge.h"
#include "broker/sync/mode.h"
#include "broker/sync/nccl_comm.h"
#include "broker/sync/round.h"
#include "broker/sync/step.h"
#include "broker/transport/hearing.h"
#include "broker/transport/link.h"
#include "broker/transport/transfer.h"
#include "broker/workers/generation.h"
#include "broker/workers/leader.h"
#include "broker/workers/liveness.h"
#include "broker/workers/map_proxy.h"
#include "broker/workers/metrics.h"
#include "broker/workers/session.h"
#include "broker/workers/supervisor.h"
#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

#define MAX_NEWER_BYTES (256 * MIB)

enum { TRIM_MS = 5000, NEWER_MESSAGE_COST = 16 * 1024 };

static const struct mode_ops *const modes[] = {&sync_mode, &ps_mode, &collective_mode};

/* Calls an operation of each mode that has it. */
#define TELL_MODES(operation, ...)                                                                 \
    for (size_t i = 0; i < COUNT_OF(modes); i++)                                                   \
        if (modes[i]->operation != NULL)                                                           \
    modes[i]->operation(__VA_ARGS__)

static const struct heartbeat_reply no_reply;
static const struct plan no_plan;

struct broker *broker_new(const struct broker_config *config, struct outbox *outbox)
{
    struct broker *broker = xcalloc(1, sizeof *broker);
    broker->config = *config;
    broker->outbox = outbox;
    broker->results.shared = config->shared_memory;
    broker->states = (struct pool){
        .shared = config->shared_memory, .lazy = true, .available = config->memory_available};
    broker->last_reply = &no_reply;
    broker->plan = &no_plan;
    broker->progress = (struct progress){.loss = NAN, .lr = NAN};
    broker->leave_at_ms = broker->name_taken_since_ms = broker->heard_at_ms = NEVER;
    broker->workers = xcalloc(config->workers, sizeof *broker->workers);
    broker->workers_count = config->workers;
    struct links_config links = {outbox, config->incarnation, config->window, .relayed = false};
    links_init(&broker->links, links);
    links_init(&broker->relayed,
               (struct links_config){outbox, links.sender, links.node_window, .relayed = true});
    supervisor_init(broker);
    generation_clear(broker);
    metrics_init(broker);
    storages_init(broker);
    replicas_init(broker);
    return broker;
}

void broker_free(struct broker *broker)
{
    TELL_MODES(clear, broker);
    timeline_clear(broker);
    objects_clear(broker);
    replicas_clear(broker);
    saves_clear(broker);
    storages_clear(broker);
    metrics_clear(broker);
    generation_clear(broker);
    supervisor_clear(broker);
    free(broker->workers);
    free(broker->failure);
    forget_acked_events(broker, NEVER);
    messages_clear(&broker->from_newer_plans);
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
                           .ranking = broker->generation.ranking,
                           .rank_table = generation_rank_table(broker),
                           .restarts = broker->generation.number +
                                       broker->workers[worker].process.starts_in_generation - 1,
                           .max_restarts = broker->last_reply->max_restarts,
                           .job_id = broker->links.self.job_id,
                           .async = broker->last_reply->async,
                           .may_merge = broker->last_reply->may_merge,
                           .local_steps = broker->last_reply->local_steps,
                           .leader = leader_before_loop(broker, worker)};
}

struct job_beginning broker_job_beginning(const struct broker *broker)
{
    return broker->last_reply->beginning;
}

uint64_t broker_peer_token(const struct broker *broker, uint64_t incarnation)
{
    const struct plan_node *node = plan_find_node(broker->plan, incarnation);
    return node == NULL ? 0 : node->token;
}

bool broker_has_lost_master(const struct broker *broker)
{
    return broker->workers_count > 0 && broker->generation.ranking.world_size > 1 &&
           broker->generation.ranking.ranks.begin == 0 && broker->workers[0].process.gone &&
           broker->last_reply->spec_digest == 0;
}

struct coord_contact broker_coord_contact(const struct broker *broker)
{
    return coord_contact_describe(broker);
}

void broker_trace(const struct broker *broker, struct trace *trace)
{
    timeline_trace(broker, trace);
}

/* Transfers outlast plans, and may be relayed by the coordinator. */
static void on_transfer_message(struct broker *broker, struct links *links, struct link *link,
                                const struct message *message)
{
    if (message->type == MSG_FETCH)
        transfers_on_fetch(broker, link->peer, &message->fetch);
    if (message->type == MSG_FRAGMENT && !catch_up_on_fragment(broker, message) &&
        !copy_tasks_on_fragment(broker, message) && !objects_on_fragment(broker, message))
        transfer_decline(links, link, &message->fragment);
}

static void on_relayed_message(struct broker *broker, const struct message *message)
{
    struct link *link = transfers_hear_relayed(broker, message);
    if (link != NULL)
        on_transfer_message(broker, &broker->relayed, link, message);
}

static void keep_for_newer_plan(struct broker *broker, struct message *message)
{
    /* A message that is dropped here counts as lost, so its link has it sent again. */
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
        links_hear(&broker->links, link, envelope);
    if (envelope->plan > broker->plan->number) {
        keep_for_newer_plan(broker, message);
        return;
    }
    if (link == NULL)
        return;
    on_transfer_message(broker, &broker->links, link, message);
    if (envelope->plan < broker->plan->number)
        return;
    if (links_receive(&broker->links, link, message))
        TELL_MODES(on_loss, broker, link->peer);
    switch (message->type) {
    case MSG_PART:
    case MSG_SUM:
        if (message->part.of_group)
            world_on_peer_message(broker, message);
        else
            step_on_chunk(broker, message);
        break;
    case MSG_WATERMARK:
        step_on_watermark(broker, message);
        break;
    case MSG_MERGE_BEGUN:
        merge_on_begun(broker, &message->merge_begun);
        break;
    case MSG_PACKET:
        if (message->packet.address.of_group)
            world_on_peer_message(broker, message);
        else
            rpc_receive(broker, message);
        break;
    default: /* A PROBE or a CREDIT has only an envelope, which links_receive() has handled. */
        break;
    }
}

static void on_peer_bytes(struct broker *broker, const struct broker_event *event)
{
    struct link *link = links_find(&broker->links, event->peer);
    if (link != NULL)
        link_hear_bytes(link, event->connection, broker->now_ms);
}

static void on_plan(struct broker *broker, struct message *message)
{
    const struct plan *plan = &message->plan;
    const struct plan_node *self = plan_find_node(plan, broker->config.incarnation);
    /* A plan is valid only for a node that is fenced for it, since it rests on what the node
     * reported then. */
    if (plan->number != broker->fenced || !broker_is_fenced(broker) || !plan_is_valid(plan) ||
        self == NULL || self->workers_count != broker->workers_count)
        return;
    ASSERT(plan->number > broker->plan->number);
    links_follow(&broker->links, plan, broker->now_ms);
    message_unref(broker->plan_message);
    broker->plan_message = message_ref(message);
    broker->plan = plan;
    broker->plan_is_foreign = false;
    broker->wants_stop |= plan->stopping;
    broker->stop_is_final |= plan->stop_is_final;
    if (plan->asked_stop_at != 0)
        broker->stop_at = plan->asked_stop_at;
    /* The metrics need the head as it was before the plan. */
    metrics_on_plan(broker);
    broker->head = plan->base.step;
    if (!lineage_contains(&plan->lineage, broker->progress.state))
        broker->progress.state = (struct state_version){0};
    if (plan->local.unmerged_plan == 0)
        broker->progress.ahead = 0;
    if (job_has_ended(plan->outcome) && broker->job_ended_at_ms == 0)
        broker->job_ended_at_ms = broker->now_ms;
    sessions_on_plan(broker);
    EACH (worker, broker, workers)
        map_proxy_on_plan(worker);
    replicas_on_plan(broker);
    timeline_on_plan(broker);
    TELL_MODES(on_plan, broker);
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

static void on_heartbeat_reply(struct broker *broker, struct message *message)
{
    const struct heartbeat_reply *reply = &message->heartbeat_reply;
    if (lifecycle_is_refused(broker, reply) || reply->answers < broker->last_reply->answers)
        return;
    bool new_coordinator = reply->coordinator != broker->last_reply->coordinator;
    message_unref(broker->reply_message);
    broker->reply_message = message_ref(message);
    broker->last_reply = reply;
    broker->name_taken_since_ms = NEVER;
    saves_on_reply(broker);
    collective_follow_generation(broker, message);
    forget_acked_events(broker, reply->events_acked);
    heartbeat_on_answer(broker, reply->answers);
    fingerprints_on_reply(broker, new_coordinator);
    if (reply->fence > broker->fenced) {
        broker->fenced = reply->fence;
        TELL_MODES(on_fence, broker);
        heartbeat_soon(broker);
    }
    if (reply->drain && !broker->draining)
        lifecycle_drain(broker);
    if (reply->dismissed)
        broker->leave_at_ms = 0;
}

static void on_coord_message(struct broker *broker, struct message *message)
{
    if (!coord_contact_accepts(broker, message))
        return;
    /* A coordinator that asks for the job does not know the job id. */
    if (message->type != MSG_ASK_JOB && !lifecycle_hear(broker, message))
        return;
    switch (message->type) {
    case MSG_ASK_JOB:
        lifecycle_describe_job(broker);
        heartbeat_soon(broker);
        break;
    case MSG_PROBE:
        heartbeat_soon(broker);
        break;
    case MSG_HEARTBEAT_REPLY:
        on_heartbeat_reply(broker, message);
        break;
    case MSG_PLAN:
        on_plan(broker, message);
        break;
    case MSG_MAP_ANSWER:
        map_proxy_on_answer(broker, message);
        break;
    case MSG_SECURE:
        exit_save_on_verdict(broker, &message->secure);
        break;
    case MSG_ACCEPTANCE:
        sessions_on_acceptance(broker, message->acceptance);
        break;
    case MSG_REFUSAL:
        sessions_on_refusal(broker, &message->refusal);
        break;
    case MSG_WRITE_MANIFEST:
    case MSG_ASK_MANIFEST:
        storage_pass_on(broker, message);
        break;
    default:
        break;
    }
}

/* Handles the messages that count only once the coordinator has accepted the worker's spec. */
static void on_admitted_message(struct broker *broker, struct worker *worker,
                                struct message *message)
{
    switch (message->type) {
    case MSG_PROGRESS:
        session_on_progress(broker, worker, message->progress);
        replica_on_progress(worker);
        break;
    case MSG_NOT_FINITE:
        fingerprints_on_not_finite(broker, worker, &message->not_finite);
        break;
    case MSG_FINGERPRINT:
        fingerprints_add(broker, worker, message);
        break;
    case MSG_SNAPSHOT:
        saves_on_snapshot(broker, worker, message);
        break;
    case MSG_DONATION:
        donor_on_snapshot(broker, worker, message);
        break;
    case MSG_NO_SNAPSHOT:
        if (message->no_snapshot.for_joiner)
            donor_on_snapshot(broker, worker, message);
        else
            saves_on_snapshot(broker, worker, message);
        break;
    case MSG_END:
        session_refuse(broker, worker, message->end.reason);
        break;
    /* broker/sync/mode.c handles gradients and NCCL's events, and broker/ps/client.c batches. */
    default:
        break;
    }
}

static void on_session_message(struct broker *broker, struct worker *worker,
                               struct message *message)
{
    const struct session *session = &worker->session;
    if (message->type == MSG_HELLO && session->mode == NULL)
        session_open(broker, worker, message->hello.spec.async ? &ps_mode : &sync_mode, message);
    if (session->mode == NULL)
        return;
    liveness_on_message(worker);
    switch (message->type) {
    case MSG_STOP:
        broker->wants_stop = true;
        broker->stop_is_final |= message->stop.final;
        broker->stop_at = broker->stop_at == 0 ? message->stop.at : broker->stop_at;
        session_on_stop(broker, worker, message->stop);
        break;
    case MSG_THAW:
        session_on_thaw(broker, worker);
        break;
    case MSG_LENGTH:
        session_on_length(broker, worker, message->length);
        break;
    case MSG_DRY:
        session_on_dry(broker, worker, message->dry);
        break;
    case MSG_RETIRE:
        if (session_on_retire(broker, worker, message->retire))
            replica_on_departure(broker, worker);
        break;
    case MSG_LEAVE:
        session_on_leave(broker, worker, message->leave);
        exit_save_on_leave(broker, worker, message->leave);
        break;
    case MSG_SECURE:
        exit_save_on_secure(broker, worker, &message->secure);
        break;
    case MSG_MAP_ASK:
        map_proxy_on_ask(worker, message);
        break;
    case MSG_PUT_OBJECT:
        objects_on_put(broker, worker, message);
        break;
    case MSG_GET_OBJECT:
        objects_on_get(worker, &message->get_object);
        break;
    case MSG_METRICS:
        metrics_add_logged(broker, &message->metrics);
        break;
    default:
        if (session->admitted)
            on_admitted_message(broker, worker, message);
    }
    if (!session->mode->on_session_message(broker, worker, message))
        session_refuse(broker, worker, session->mode->refusal_reason);
}

static void on_worker_exit(struct broker *broker, struct worker *worker,
                           const struct broker_event *event)
{
    exit_save_settle_withheld(broker, worker, event->exit == EXIT_CLEAN);
    struct worker_exit exit = supervisor_on_exit(broker, worker, event);
    TELL_MODES(on_worker_exit, broker, worker, exit);
}

/* A process that comes to a running job may have another program, so it speaks only for itself. */
static void on_program_failure(struct broker *broker, struct worker *worker, const char *reason)
{
    bool is_under_way = broker->plan->base.plan != 0 && !job_has_ended(broker->plan->outcome);
    if (worker->process.was_admitted || !is_under_way)
        lifecycle_fail_job(broker, reason);
    else if (!worker->process.refused)
        session_refuse(broker, worker, text_sanitized(reason).text);
}

static void on_worker_event(struct broker *broker, const struct broker_event *event)
{
    ASSERT(event->worker < broker->workers_count);
    struct worker *worker = &broker->workers[event->worker];
    timeline_on_worker_event(broker, worker);
    if (event->kind == ON_WORKER_STARTED) {
        supervisor_on_start(broker, worker, event->pid);
    } else if (event->kind == ON_WORKER_FAILS_JOB) {
        on_program_failure(broker, worker, event->message->hello.failure);
    } else if (event->kind == ON_WORKER_MUST_FINISH) {
        supervisor_on_must_finish(broker, worker);
    } else if (event->kind == ON_WORKER_EXITED) {
        on_worker_exit(broker, worker, event);
    } else if (event->role == CHANNEL_GROUP && event->kind == ON_WORKER_MESSAGE) {
        world_on_worker_message(broker, worker, event->message);
    } else if (event->role == CHANNEL_GROUP) {
        world_detach(broker, worker);
    } else if (event->kind == ON_WORKER_MESSAGE) {
        on_session_message(broker, worker, event->message);
    } else {
        donor_on_session_close(broker, worker);
        session_close(broker, worker);
    }
}

static void advance_sessions(struct broker *broker)
{
    EACH (worker, broker, workers) {
        if (worker->session.mode == NULL)
            continue;
        supervisor_check_stream(broker, worker);
        if (session_admit(broker, worker))
            replica_on_admission(broker, worker);
        session_advance(broker, worker);
        readiness_advance(broker, worker);
        liveness_end_if_hung(broker, worker);
    }
}

static void trim(struct broker *broker)
{
    if (broker->now_ms < broker->trim_at_ms)
        return;
    pool_trim(&broker->results);
    pool_trim(&broker->scratch);
    pool_trim(&broker->states);
    TELL_MODES(trim, broker);
    broker->trim_at_ms = broker->now_ms + TRIM_MS;
}

/* After every event, each module does what has become due. */
static void advance(struct broker *broker)
{
    coord_contact_advance(broker);
    saver_advance(broker);
    supervisor_advance(broker);
    saves_advance(broker);
    nccl_comm_advance(broker);
    /* Transfers go before steps, which would otherwise fill each link's window. */
    transfers_advance(broker);
    /* Results are taken before the sessions advance, so that workers get them at once. */
    sync_take_results(broker);
    objects_advance(broker);
    advance_sessions(broker);
    round_advance(broker);
    /* These modules fetch or save what the sessions have just been found to need. */
    exit_save_advance(broker);
    catch_up_advance(broker);
    donor_advance(broker);
    copy_tasks_advance(broker);
    /* The cache expires shares only after their users have had a turn. */
    shares_advance(broker);
    for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
        storage_advance(broker, &broker->storages[kind]);
    world_advance(broker);
    rpc_advance(broker);
    timeline_observe(broker);
    /* Links come after all senders: any message carries credit, which saves a CREDIT. */
    broker_wake_at(broker, links_advance(&broker->links, broker->now_ms));
    broker_wake_at(broker, links_advance(&broker->relayed, broker->now_ms));
    trim(broker);
    lifecycle_advance(broker);
    /* The heartbeat is last, so that it includes all that has happened. */
    if (!broker->exited && broker->now_ms >= broker->heartbeat_at_ms) {
        heartbeat_send(broker);
        broker->heartbeat_at_ms = broker->now_ms + HEARTBEAT_MS;
    }
}

/* If this process was frozen, that time must not count as silence of its workers and peers. */
static void discount_absence(struct broker *broker, uint64_t now_ms)
{
    uint64_t absence_ms = now_ms - broker->now_ms;
    if (absence_ms < 2 * (uint64_t)HEARTBEAT_MS)
        return;
    links_discount_absence(&broker->links, absence_ms);
    links_discount_absence(&broker->relayed, absence_ms);
    liveness_discount_absence(broker, absence_ms);
    storages_discount_absence(broker, absence_ms);
    copy_tasks_discount_absence(broker);
    TELL_MODES(discount_absence, broker, absence_ms);
    if (broker->heard_at_ms != NEVER)
        broker->heard_at_ms += absence_ms;
    broker->name_taken_since_ms = NEVER;
}

uint64_t broker_step(struct broker *broker, const struct broker_event *event)
{
    if (broker->exited)
        return NEVER;
    discount_absence(broker, event->now_ms);
    broker->now_ms = event->now_ms;
    broker->now_us = event->now_ms * 1000 + event->extra_us;
    links_set_time(&broker->links, broker->now_us);
    links_set_time(&broker->relayed, broker->now_us);
    broker->wake_at_ms = NEVER;
    switch (event->kind) {
    case ON_TIME:
        break;
    case ON_COORD_MESSAGE:
        if (event->message->envelope.to != 0)
            on_relayed_message(broker, event->message);
        else
            on_coord_message(broker, event->message);
        break;
    case ON_PEER_BYTES:
        on_peer_bytes(broker, event);
        break;
    case ON_PEER_MESSAGE:
        links_time_arrival(&broker->links, event->message);
        on_peer_message(broker, event->message);
        break;
    case ON_WORKER_MESSAGE:
    case ON_CHANNEL_CLOSED:
    case ON_WORKER_STARTED:
    case ON_WORKER_EXITED:
    case ON_WORKER_FAILS_JOB:
    case ON_WORKER_MUST_FINISH:
        on_worker_event(broker, event);
        timeline_observe(broker);
        break;
    case ON_SERVICE_MESSAGE:
    case ON_SERVICE_STARTED:
    case ON_SERVICE_EXITED:
        storage_on_event(broker, event);
        break;
    case ON_TERM:
        coord_contact_follow(broker, event->term);
        break;
    case ON_MASTER_USED:
        generation_fix_ranks(broker);
        break;
    case ON_DRAIN:
        /* The archive ignores signals, since one sent to the whole machine must leave it running
         * for the last save. */
        if (!broker->config.archive)
            lifecycle_drain(broker);
        break;
    }
    advance(broker);
    if (broker->outbox->out_of_memory)
        out_of_memory();
    return min_u64(broker->wake_at_ms, broker->heartbeat_at_ms);
}

/* The top of the coordinator: who handles which message, and the order in which the modules
 * advance. */
#include "coord/coord.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/checkpoint/import.h"
#include "coord/checkpoint/manifests.h"
#include "coord/checkpoint/reconcile.h"
#include "coord/checkpoint/schedule.h"
#include "coord/checkpoint/shared_dir.h"
#include "coord/context.h"
#include "coord/handlers/clients.h"
#include "coord/handlers/heartbeat.h"
#include "coord/handlers/persist.h"
#include "coord/handlers/reply.h"
#include "coord/handlers/shutdown.h"
#include "coord/integrity/drift.h"
#include "coord/integrity/rollback.h"
#include "coord/job/events.h"
#include "coord/job/faults.h"
#include "coord/job/lifecycle.h"
#include "coord/job/progress.h"
#include "coord/job/record.h"
#include "coord/job/restore.h"
#include "coord/job/store.h"
#include "coord/membership/archive.h"
#include "coord/membership/generation.h"
#include "coord/membership/nodes.h"
#include "coord/membership/presence.h"
#include "coord/membership/ranks.h"
#include "coord/monitor/fault_report.h"
#include "coord/monitor/goodput.h"
#include "coord/monitor/history.h"
#include "coord/monitor/plan_events.h"
#include "coord/monitor/staleness.h"
#include "coord/monitor/status.h"
#include "coord/monitor/throughput.h"
#include "coord/plan/change.h"
#include "coord/plan/desertion.h"
#include "coord/plan/early_end.h"
#include "coord/plan/exclusion.h"
#include "coord/plan/mode.h"
#include "coord/plan/outcome.h"
#include "coord/plan/takeover.h"
#include "coord/policy/admission.h"
#include "coord/policy/balance.h"
#include "coord/policy/maps.h"
#include "coord/policy/poison.h"
#include "coord/policy/startup_errors.h"
#include "coord/policy/streams.h"

static void report_restart(struct coord *coord, const struct coord_config *config)
{
    if (config->was_handed_over)
        events_emit(coord, EVENT_NODE_JOINED, config->node, NULL, "%s coordinates from now on",
                    config->node);
    else if (context_has_place(coord))
        events_emit(coord, EVENT_COORDINATOR_RESTARTED, config->node, NULL,
                    "the coordinator was lost, and %s has taken over", config->node);
    else
        events_emit(coord, EVENT_COORDINATOR_RESTARTED, NULL, NULL,
                    "the coordinator has restarted");
}

struct coord *coord_new(const struct coord_config *config, struct outbox *outbox, uint64_t now_ms)
{
    const struct record *record = config->record;
    bool new_run = config->new_cluster || record->members_count == 0;
    struct coord *coord = xcalloc(1, sizeof *coord);
    coord->options = config->job;
    coord->pid = config->pid;
    coord->random = config->random;
    coord->term = config->term;
    coord->outbox = outbox;
    coord->now_ms = now_ms;
    restore_from_record(coord, record, config->shared_dir, new_run);
    archive_init(coord);
    rollback_init(coord);
    schedule_init(coord);
    reconcile_init(coord);
    poison_clear(&coord->poison);
    takeover_init(coord);
    history_init(coord, config->history, new_run);
    goodput_restore(coord);
    restore_threads(coord, record);
    /* A new run may be of another program, whose maps mean something else. */
    maps_restore(coord, config->maps, new_run);
    if (!new_run) {
        progress_restore(coord, &record->status);
        faults_restore(coord, &record->status);
        nodes_restore(coord, record);
        report_restart(coord, config);
        presence_take_account(coord, config->lost_node, config->silent_ms);
    }
    record_revise(coord);
    return coord;
}

void coord_free(struct coord *coord)
{
    history_clear(&coord->history);
    staleness_clear(&coord->staleness);
    change_clear(&coord->change);
    maps_clear(&coord->maps);
    poison_clear(&coord->poison);
    import_clear(&coord->import);
    free(coord->copy_index.items);
    drift_clear(&coord->drift);
    generation_free_texts(&coord->membership.generation);
    nodes_free(coord);
    faults_clear(&coord->faults);
    store_clear(&coord->store);
    restore_free_job(coord);
    free(coord);
}

struct status coord_status(struct coord *coord, struct arena *arena)
{
    return status_build(coord, false, arena);
}

uint64_t coord_job_id(const struct coord *coord)
{
    return coord->job.record.job_id;
}

bool coord_has_dismissed_all(const struct coord *coord)
{
    return coord->replication.closed;
}

enum job_state coord_outcome(const struct coord *coord)
{
    return coord->shutdown.has_resigned ? JOB_WAITING : coord->job.outcome;
}

uint64_t coord_pause_ms(const struct coord *coord)
{
    return context_pause_ms(coord);
}

static void on_message(struct coord *coord, struct message *message, uint64_t from)
{
    bool is_of_job = message->envelope.job_id == coord->job.record.job_id;
    switch (message->type) {
    /* These come from brokers. The first two may be about another job. */
    case MSG_HEARTBEAT:
        heartbeat_take(coord, message);
        break;
    case MSG_JOB:
        takeover_on_job(coord, message);
        break;
    case MSG_APPLICANT:
        if (is_of_job)
            admission_on_applicant(coord, message);
        break;
    case MSG_MAP_ASK:
        if (is_of_job)
            maps_on_ask(coord, message);
        break;
    case MSG_MANIFEST:
        if (is_of_job) {
            import_on_manifest(coord, &message->manifest);
            manifests_on_read(coord, &message->manifest);
        }
        break;
    /* These are brokers' answers to clients. */
    case MSG_OUTPUT:
        context_send(coord, TO_CLIENT, message->output.client, *message);
        break;
    case MSG_TRACE:
        context_send(coord, TO_CLIENT, message->trace.client, *message);
        break;
    /* These come from clients. io/main.c answers those that need only the database. */
    case MSG_ASK_STATUS:
        clients_send_status(coord, from);
        break;
    case MSG_STOP:
        clients_on_stop(coord, from);
        break;
    case MSG_DRAIN:
        clients_on_drain(coord, message->drain.text, from);
        break;
    case MSG_ASK_SAVE:
        clients_on_ask_save(coord, message->ask_save.step, from);
        break;
    case MSG_ASK_CATALOG:
        clients_on_ask_catalog(coord, &message->ask_catalog, from);
        break;
    case MSG_ASK_CLUSTER_INFO:
        clients_send_cluster_info(coord, from);
        break;
    case MSG_ASK_OUTPUT:
        clients_on_ask_output(coord, message->ask_output, from);
        break;
    case MSG_ASK_TRACE:
        clients_on_ask_trace(coord, message->ask_trace, from);
        break;
    default:
        break;
    }
}

static void on_event(struct coord *coord, const struct coord_event *event)
{
    switch (event->kind) {
    case COORD_TIME:
        break;
    case COORD_MESSAGE:
        on_message(coord, event->message, event->from);
        break;
    case COORD_STORED:
        persist_on_stored(coord);
        break;
    case COORD_STOP:
        lifecycle_on_signal(coord);
        break;
    case COORD_RESIGN:
        shutdown_resign(coord);
        break;
    case COORD_HANGUP:
        presence_on_hangup(coord, event->from);
        break;
    case COORD_DATABASE_PROBLEM:
        store_set_problem(coord, event->text);
        break;
    case COORD_REFUSED:
        events_emit(coord, EVENT_NODE_REFUSED, NULL, NULL, "%s", event->text);
        break;
    }
}

/* The job's state takes on the plan last, so that the modules before it can see what changes. */
static void on_new_plan(struct coord *coord, struct recovery_point base)
{
    const struct plan *plan = &coord->change.next.plan;
    bool is_live = base.checkpoint == NULL && base.version.plan != 0;
    early_end_follow(coord, &coord->change.next);
    history_on_plan(coord, !is_live);
    plan_events_emit(coord, !is_live, base.rolls_back);
    outcome_on_plan(coord, base.version.step, is_live);
    goodput_on_plan(coord);
    throughput_on_plan(coord, plan);
    lifecycle_on_plan(coord, plan);
    progress_on_plan(coord, plan, is_live, base.rolls_back);
}

static void advance_change(struct coord *coord)
{
    struct recovery_point base;
    if (change_install(coord))
        reply_with_plan(coord);
    if (change_fence(coord))
        reply_to_nodes(coord);
    if (change_decide(coord, &base))
        on_new_plan(coord, base);
    change_prepare(coord);
}

static void advance(struct coord *coord)
{
    /* Everything else depends on which nodes are up. */
    heartbeat_check_silence(coord);
    reply_invalidate_cache(coord);

    /* Replicas are compared before reconcile_advance(), the pass over all checkpoints, which could
     * commit a save of their state. */
    drift_advance(coord);

    /* A node that joins late changes the ranks, which restarts all workers if those are fixed. */
    if (ranks_advance(coord)) {
        reply_invalidate_cache(coord);
        reply_to_nodes(coord);
    }
    if (generation_advance(coord))
        reply_to_nodes(coord);

    /* The pass writes manifests, which say whether the job ends. */
    if (coord->change.phase == PHASE_STEADY)
        early_end_follow(coord, &coord->change.current);

    /* The pass gives copy tasks to the shared dir's writer, so that is chosen first. */
    const struct node *new_writer = shared_dir_advance(coord);
    if (new_writer != NULL)
        reply_send(coord, new_writer);
    if (reconcile_advance(coord))
        reply_with_new_tasks(coord);

    /* These use what the pass has found, and may start the job, end it, or ask for a new plan. A
     * slot that keeps failing comes before desertion, since it is the better reason for a
     * failure. */
    startup_errors_advance(coord);
    poison_advance(coord);
    admission_advance(coord);
    desertion_advance(coord);
    exclusion_advance(coord);
    streams_advance(coord);
    mode_of_job(coord)->advance(coord);
    /* Balancing comes last, since it yields to any other request. */
    balance_advance(coord);

    /* One change of plan serves all the requests above. */
    advance_change(coord);

    fault_report_advance(coord);
    plan_events_report_surplus(coord);
    history_advance(coord);
    shutdown_advance(coord);
    /* One revision of the record holds all that has been decided. */
    persist_renew_term(coord);
    persist_if_changed(coord);
}

uint64_t coord_step(struct coord *coord, const struct coord_event *event)
{
    if (coord->shutdown.exited)
        return NEVER;
    uint64_t last_step_ms = coord->now_ms;
    coord->now_ms = event->now_ms;
    coord->wake_at_ms = event->now_ms + HEARTBEAT_MS;
    presence_discount_absence(coord, last_step_ms);
    /* A large job takes in messages for a while, and then advances once for all of them. */
    uint64_t due_ms = coord->advanced_ms + context_pause_ms(coord);
    bool early = event->kind == COORD_MESSAGE && coord->now_ms < due_ms;
    if (!early)
        reply_invalidate_cache(coord);
    on_event(coord, event);
    if (early)
        return due_ms;
    coord->advanced_ms = coord->now_ms;
    advance(coord);
    if (coord->outbox->out_of_memory)
        out_of_memory();
    return coord->wake_at_ms;
}

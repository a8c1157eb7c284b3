#include "broker/monitor/heartbeat.h"

#include <stdlib.h>
#include <utlist.h>

#include "broker/checkpoint/exit_save.h"
#include "broker/checkpoint/fingerprints.h"
#include "broker/checkpoint/storage.h"
#include "broker/collective/deadlock.h"
#include "broker/monitor/timeline.h"
#include "broker/ps/server.h"
#include "broker/replica/catch_up.h"
#include "broker/replica/copy_tasks.h"
#include "broker/replica/replica.h"
#include "broker/sync/merge.h"
#include "broker/sync/nccl_comm.h"
#include "broker/sync/nccl_step.h"
#include "broker/sync/pace.h"
#include "broker/sync/round.h"
#include "broker/transport/hearing.h"
#include "broker/transport/link.h"
#include "broker/workers/generation.h"
#include "broker/workers/liveness.h"
#include "broker/workers/metrics.h"
#include "broker/workers/session.h"
#include "broker/workers/supervisor.h"
#include "common/util/xalloc.h"

/* Only the shortest round trip counts, since a reply may have waited for a coordinator that was
 * down. */
void heartbeat_on_answer(struct broker *broker, uint64_t number)
{
    struct round_trip *trip = &broker->heartbeats.round_trip;
    if (trip->heartbeat != 0 && number >= trip->heartbeat)
        *trip = (struct round_trip){min_u64(trip->ms == 0 ? NEVER : trip->ms,
                                            max_u64(1, broker->now_ms - trip->sent_at_ms))};
}

struct liveness heartbeat_liveness(const struct broker *broker, const struct worker *worker)
{
    const struct session *session = &worker->session;
    const struct pace *pace = &session->sync.pace;
    uint64_t pace_ms = max_u64(pace->pace_ms, session->ps_client.pace_ms);
    bool is_merging = plan_has_local_steps(broker->plan) &&
                      (merge_is_held_up_by(broker, worker) || replica_has_orders(session));
    return (struct liveness){
        .away = session->away,
        /* A worker that got its slots back within the same step could keep that step from ever
         * ending. */
        .resting = (worker->backoff.has_lost_slots && broker->head == worker->backoff.step) ||
                   broker->now_ms < worker->backoff.until_ms,
        .retiring = session->retiring && (session->departing || !round_holds_leavers(broker)),
        .departing = session->departing,
        .dry = session->dry,
        .awaited = pace_is_awaited(broker, worker),
        .has_grace = pace_ms == 0 || session->saves.snapshots > 0 || session->replica.loading ||
                     session->saves.exit_save_until_ms != 0 || session->sync.nccl_rank.aborting ||
                     is_merging,
        .reducing = nccl_step_is_summing(broker, worker),
        .quiet_ms = liveness_quiet_ms(broker, session),
        .done_ms = broker->now_ms - pace->done_at_ms,
        .pace_ms = pace_ms,
        .slot_ns = pace_usual_slot_ns(pace),
    };
}

static struct worker_heartbeat describe_worker(const struct broker *broker,
                                               const struct worker *worker, struct arena *arena)
{
    const struct session *session = &worker->session;
    return (struct worker_heartbeat){
        .start = worker->start,
        .pid = worker->process.pid,
        .restarts = worker->process.starts - (worker->process.starts > 0),
        .on_gpu = session->hello != NULL && session->hello->hello.on_gpu,
        .gpu = session->hello == NULL ? 0 : session->hello->hello.gpu,
        .state = supervisor_state(broker, worker),
        .gone = worker->process.gone,
        .admitted = session_is_active(session),
        .ready = session->replica.ready,
        .led = worker->led,
        .attached = session->hello != NULL,
        .liveness = heartbeat_liveness(broker, worker),
        .securing = session->saves.has_verdict ? 0 : session->saves.securing,
        .owes_fingerprint = exit_save_owes_fingerprint(broker, session),
        .withheld = exit_save_withheld(worker),
        .awaits_servers = session->ps_client.leaving,
        .holds = session->ended ? (struct state_version){0} : session->replica.holds,
        .applied = session->progress.state,
        .step = worker->process.step,
        .length = session->length,
        .stream_end = session_stream_end(worker),
        .seeks = session->progress.seeks,
        .thaws = session->thaws,
        .commits = worker->process.commits,
        .has_failed = worker->process.has_had_error,
        .failed_in = worker->process.failed_in,
        .error = worker->process.error,
        .late_error = worker->process.late_error,
        .must_finish = worker->process.must_finish,
        .startup_error = worker->process.startup_error,
        .wait = deadlock_describe_wait(broker, worker, arena),
        .workload = timeline_workload(broker, worker),
        .local = session->replica.local,
        .needs_snapshot = session->replica.needs_snapshot,
    };
}

/* The caller frees the stored copies. */
static struct inventory describe_storage(const struct broker *broker, enum storage_kind kind)
{
    const struct storage *storage = &broker->storages[kind];
    const struct open_share *share;
    struct inventory inventory = *storage_inventory(storage);
    inventory.problem = storage->problem;
    inventory.stored_copies = NULL;
    inventory.stored_copies_count = 0;
    EACH (stored_copy, storage_inventory(storage), stored_copies)
        *APPEND(&inventory, stored_copies) = *stored_copy;
    DL_FOREACH (broker->saves.pending, share)
        if (kind == STORAGE_NODE)
            *APPEND(&inventory, stored_copies) =
                (struct stored_copy){share->id, share->uploaded, .condition = COPY_IN_MEMORY,
                                     .checked = true, .upload = share->upload};
    return inventory;
}

/* A spec can be large, so it is sent only until the coordinator has judged it. */
static void send_new_specs(struct broker *broker)
{
    uint64_t sent = 0;
    EACH (worker, broker, workers) {
        const struct session *session = &worker->session;
        if (session->hello == NULL || session->admitted || session->ended ||
            session->applicant_digest == sent)
            continue;
        broker_tell_coord(
            broker, &(struct message){MSG_APPLICANT, .applicant = session_applicant(session)});
        sent = session->applicant_digest;
    }
}

void heartbeat_send(struct broker *broker)
{
    struct message message = {
        MSG_HEARTBEAT,
        .heartbeat = {.number = ++broker->heartbeats.sent,
                      .name = broker->config.name,
                      .address = broker->config.address,
                      .token = broker->config.token,
                      .pid = broker->config.pid,
                      .checkpoint_pid = broker->storages[STORAGE_NODE].pid,
                      .fenced = broker->fenced,
                      .plan = broker->plan_is_foreign ? 0 : broker->plan->number,
                      .outcome = broker->plan->outcome,
                      .reason = broker->plan->reason,
                      .head = broker->head,
                      .clock_ms = broker->now_ms,
                      .head_age_ms = broker->now_ms - broker->timeline.moved_ms,
                      .progress = broker->progress,
                      .wants_stop = broker->wants_stop,
                      .stop_at = broker->stop_at,
                      .stop_is_final = broker->stop_is_final,
                      .failure = broker->failure,
                      .draining = broker->draining && !round_holds_leavers(broker),
                      .exiting = broker->exited,
                      .deaf = broker->now_ms - broker->heard_at_ms >= SILENCE_MS,
                      .sum = nccl_comm_sum_kind(broker),
                      .ranking = broker->generation.ranking,
                      .writer_choice = broker->storages[STORAGE_SHARED].writer_choice,
                      .skipped_save = broker->saves.skipped,
                      .lagged_save = broker->saves.lagged,
                      .server = server_describe(broker),
                      .metric_batch = metrics_next_batch(broker),
                      .traffic = timeline_traffic(broker),
                      .save_problem = broker->saves.problem,
                      .shared_dir_visibility = broker->mark.visibility,
                      .mark_token = broker->mark.token,
                      .mark_age_ms = broker->now_ms - broker->mark.seen_at_ms,
                      .round_trip_ms = broker->heartbeats.round_trip.ms,
                      .saver_step = broker->supervision.saver_step},
    };
    struct heartbeat *heartbeat = &message.heartbeat;
    struct arena *arena = or_abort(arena_new());
    EACH (event, &broker->node_events, items)
        *APPEND(heartbeat, node_events) = *(const struct node_event *)*event;
    generation_describe(broker, heartbeat);
    catch_up_describe(broker, heartbeat);
    copy_tasks_describe(broker, heartbeat);
    fingerprints_describe(broker, heartbeat);
    EACH (worker, broker, workers)
        *APPEND(heartbeat, workers) = describe_worker(broker, worker, arena);
    EACH (link, &broker->links, items)
        if (link_is_in_doubt(link, broker->now_ms))
            *APPEND(heartbeat, silent_peers) =
                (struct silent_peer){link->peer, link_silent_ms(link, broker->now_ms)};
    const struct logged_result *entry;
    if (broker_is_fenced(broker))
        DL_FOREACH (broker->result_log.entries, entry)
            *APPEND(heartbeat, logged) =
                (struct logged){entry->result.version, entry->result.parent.step};
    struct inventory storages[STORAGE_KINDS] = {describe_storage(broker, STORAGE_NODE),
                                                describe_storage(broker, STORAGE_SHARED)};
    heartbeat->storages = storages;
    heartbeat->storages_count = 1 + (broker->storages[STORAGE_SHARED].path != NULL &&
                                     !broker->storages[STORAGE_SHARED].only_moves);
    broker_tell_coord(broker, &message);
    free(storages[STORAGE_NODE].stored_copies);
    free(storages[STORAGE_SHARED].stored_copies);
    free(heartbeat->node_events);
    free(heartbeat->workers);
    free(heartbeat->logged);
    free(heartbeat->server.staged);
    free(heartbeat->silent_peers);
    free(heartbeat->downloads);
    free(heartbeat->fingerprints);
    arena_free(arena);
    send_new_specs(broker);
    if (broker->heartbeats.round_trip.heartbeat == 0)
        broker->heartbeats.round_trip = (struct round_trip){
            broker->heartbeats.round_trip.ms, broker->heartbeats.sent, broker->now_ms};
}

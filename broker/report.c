/* The heartbeat: everything that the coordinator needs to know of this node, each time. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "broker/core.h"
#include "common/must.h"

void report_soon(struct broker *broker)
{
    broker->report_at_ms = 0;
}

struct note *report_note(struct broker *broker, enum event_kind kind, const struct worker *worker,
                         const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    report_soon(broker);
    /* In a flood, the first ones say what went wrong. */
    if (broker->notes_count == MAX_NOTES)
        return NULL;
    broker->notes[broker->notes_count] = (struct note){
        ++broker->notes_made, kind, worker == NULL ? NULL : worker->name, must_format("%s", text)};
    return &broker->notes[broker->notes_count++];
}

void report_forget_notes(struct broker *broker, uint64_t taken)
{
    uint32_t kept = 0;
    for (uint32_t i = 0; i < broker->notes_count; i++) {
        if (broker->notes[i].number <= taken) {
            free((char *)broker->notes[i].text);
            free((char *)broker->notes[i].error);
            free((char *)broker->notes[i].cause);
        } else {
            broker->notes[kept++] = broker->notes[i];
        }
    }
    broker->notes_count = kept;
}

/* Only the shortest counts, since an answer may have waited for a coordinator that was away. */
void report_on_answer(struct broker *broker, uint64_t number)
{
    struct round_trip *trip = &broker->round_trip;
    if (trip->report != 0 && number >= trip->report)
        *trip = (struct round_trip){min_u64(trip->ms == 0 ? NEVER : trip->ms,
                                            max_u64(1, broker->now_ms - trip->sent_at_ms))};
}

static struct worker_report describe(const struct broker *broker, const struct worker *worker,
                                     struct arena *arena)
{
    const struct trainee *trainee = &worker->trainee;
    return (struct worker_report){
        .start = worker->start,
        .pid = worker->process.pid,
        .restarts = worker->process.starts - (worker->process.starts > 0),
        .gpu = trainee->hello == NULL ? 0 : trainee->hello->hello.gpu,
        .state = roster_state(broker, worker),
        .gone = worker->process.gone,
        .admitted = trainee_is_active(trainee),
        .ready = trainee->ready,
        .led = worker->led,
        .attached = trainee->hello != NULL,
        .attendance = attendance_of(broker, worker),
        .securing = trainee->has_verdict ? 0 : trainee->securing,
        .owes_fingerprint = parting_owes_fingerprint(broker, trainee),
        .withheld = parting_withheld(worker),
        .awaits_servers = trainee->agent.leaving,
        .holds = trainee->ended ? (struct state_name){0} : trainee->holds,
        .applied = trainee->progress.state,
        .step = worker->process.step,
        .commits = worker->process.commits,
        .failed_in = worker->process.failed_in,
        .error = worker->process.error,
        .late_error = worker->process.late_error,
        .wait = waits_describe(broker, worker, arena),
        .workload = activity_workload(broker, worker),
    };
}

/* The caller frees the holdings. */
static struct inventory take_stock(const struct broker *broker, enum depot_kind kind)
{
    const struct depot *depot = &broker->depots[kind];
    const struct open_share *share;
    struct inventory inventory = *depot_inventory(depot);
    inventory.problem = depot->problem;
    inventory.holdings = NULL;
    inventory.holdings_count = 0;
    EACH (holding, depot_inventory(depot), holdings)
        *APPEND(&inventory, holdings) = *holding;
    DL_FOREACH (broker->saves.fresh, share)
        if (kind == DEPOT_NODE)
            *APPEND(&inventory, holdings) =
                (struct holding){share->id, .condition = COPY_IN_MEMORY, .checked = true};
    return inventory;
}

void report_to_coord(struct broker *broker, struct message *message)
{
    message->envelope = broker->links.self;
    outbox_send(broker->outbox, TO_COORD, 0, message);
}

/* A spec can be large, so it is sent only until the coordinator has judged it. */
static void send_new_specs(struct broker *broker)
{
    uint64_t sent = 0;
    EACH (worker, broker, workers) {
        const struct trainee *trainee = &worker->trainee;
        if (trainee->hello == NULL || trainee->admitted || trainee->ended ||
            trainee->digest == sent)
            continue;
        report_to_coord(broker, &(struct message){MSG_SPEC, .spec = trainee->hello->hello.spec});
        sent = trainee->digest;
    }
}

void report_send(struct broker *broker)
{
    struct message message = {
        MSG_REPORT,
        .report = {.number = ++broker->reports,
                   .name = broker->config.name,
                   .address = broker->config.address,
                   .token = broker->config.token,
                   .pid = broker->config.pid,
                   .checkpoint_pid = broker->depots[DEPOT_NODE].pid,
                   .frozen = broker->frozen,
                   .plan = broker->plan_is_foreign ? 0 : broker->plan->number,
                   .outcome = broker->plan->outcome,
                   .reason = broker->plan->reason,
                   .head = broker->head,
                   .clock_ms = broker->now_ms,
                   .head_age_ms = broker->now_ms - broker->timeline.moved_ms,
                   .progress = broker->progress,
                   .wants_stop = broker->wants_stop,
                   .stop_at = broker->stop_at,
                   .draining = broker->draining,
                   .exiting = broker->exited,
                   .deaf = broker->now_ms - broker->heard_at_ms >= SILENCE_MS,
                   .sum = crew_sum_kind(broker),
                   .ranking = broker->ranking,
                   .skipped_save = broker->saves.skipped,
                   .lagged_save = broker->saves.lagged,
                   .notes = broker->notes,
                   .notes_count = broker->notes_count,
                   .server = server_describe(broker),
                   .readings = readings_to_report(broker),
                   .traffic = activity_traffic(broker),
                   .save_problem = broker->saves.problem,
                   .volume_sight = broker->mark.sight,
                   .mark_token = broker->mark.token,
                   .mark_age_ms = broker->now_ms - broker->mark.seen_at_ms,
                   .round_trip_ms = broker->round_trip.ms,
                   .saver_step = broker->saver_step},
    };
    struct report *report = &message.report;
    struct arena *arena = must(arena_new());
    round_report(broker, report);
    catch_up_report(broker, report);
    chores_report(broker, report);
    checks_report(broker, report);
    EACH (worker, broker, workers)
        *APPEND(report, workers) = describe(broker, worker, arena);
    EACH (link, &broker->links, items)
        if (link_is_in_doubt(link, broker->now_ms))
            *APPEND(report, silent_peers) =
                (struct silent_peer){link->peer, broker->now_ms - link->heard_at_ms};
    const struct log_entry *entry;
    if (broker_is_frozen(broker))
        DL_FOREACH (broker->log.entries, entry)
            *APPEND(report, log) = entry->result.name;
    struct inventory depots[DEPOT_KINDS] = {take_stock(broker, DEPOT_NODE),
                                            take_stock(broker, DEPOT_VOLUME)};
    report->depots = depots;
    report->depots_count = 1 + (broker->depots[DEPOT_VOLUME].path != NULL);
    report_to_coord(broker, &message);
    free(depots[DEPOT_NODE].holdings);
    free(depots[DEPOT_VOLUME].holdings);
    free(report->workers);
    free(report->log);
    free(report->server.staged);
    free(report->silent_peers);
    free(report->downloads);
    free(report->fingerprints);
    arena_free(arena);
    send_new_specs(broker);
    if (broker->round_trip.report == 0)
        broker->round_trip =
            (struct round_trip){broker->round_trip.ms, broker->reports, broker->now_ms};
    broker->report_at_ms = broker->now_ms + HEARTBEAT_MS;
}

/* Routing events, storing the record, and the end of the job. */
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"

#include "common/util/text.h"
#include "coord/core.h"

enum { NODES_PER_PAUSE_MS = 12 };

/* The number of threads changes the bits, so a job keeps the one that it has begun with. */
static void settle_threads(struct coord *coord, const struct record *record)
{
    uint32_t wanted = (uint32_t)max_u64(coord->options.threads, 1);
    bool begun = record->checkpoints_count > 0 || record->members_count > 0;
    coord->record.threads = begun ? record->threads : 0;
    if (!coord->options.exact)
        return;
    if (coord->record.threads == 0 && record->checkpoints_count > 0)
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "this job has run without --exact, so only its steps from here on are exact");
    if (coord->record.threads == 0)
        coord->record.threads = wanted;
    if (coord->options.threads != 0 && coord->record.threads != wanted)
        coord_event(
            coord, EVENT_WARNING, NULL, NULL,
            "workers keep the %u thread%s that this exact job began with, not OMP_NUM_THREADS=%u",
            coord->record.threads, plural(coord->record.threads), wanted);
}

/* A start that is refused, or never gets going, must not change what is known of the job. */
static void remember_former(struct coord *coord, const struct record *record)
{
    if (record->checkpoints_count == 0)
        return;
    coord->former = (struct former){or_abort(arena_new()), *record};
    if (!schema_own(&record_schema, &coord->former.record, coord->former.arena))
        out_of_memory();
}

static void keep_former(struct coord *coord, struct record *record)
{
    const struct record *former = &coord->former.record;
    if (coord->trained || checkpoints_saved_step(coord) != former->status.checkpoint.step) {
        arena_free(coord->former.arena);
        coord->former = (struct former){0};
    }
    if (coord->former.arena == NULL)
        return;
    record->status = former->status;
    record->shared_dir = former->shared_dir;
    record->one_machine = former->one_machine;
    record->threads = former->threads;
    if (coord->outcome == JOB_FAILED) {
        record->spec = former->spec;
        record->resumed_from = former->resumed_from;
    }
}

struct coord *coord_new(const struct coord_config *config, struct outbox *outbox, uint64_t now_ms)
{
    const struct record *record = config->record;
    bool new_run = config->new_cluster || record->members_count == 0;
    struct coord *coord = xcalloc(1, sizeof *coord);
    coord->options = config->job;
    coord->schedule = (struct schedule){.owed = NEVER, .every = config->job.checkpoint_every};
    coord->replication = (struct replication){.saving = NEVER, .stuck = NEVER};
    coord->pid = config->pid;
    coord->outbox = outbox;
    coord->now_ms = now_ms;
    coord->first_admitted_ms = coord->redoing_from = NEVER;
    coord->rollback.began_ms = now_ms;
    archive_begin(coord);
    coord->progress = (struct progress){.loss = NAN, .lr = NAN};
    coord->record = (struct record){
        .job_id = record->job_id,
        .run_id = record->run_id == 0 ? record->job_id : record->run_id,
        .previous_runs = coord->previous_runs,
        .shared_dir = config->shared_dir,
        .one_machine = config->job.one_machine,
        .plan = record->plan,
        .resumed_from = config->job.resume_from == record->resumed_from ? record->resumed_from : 0,
        .corrupt_from = record->corrupt_from,
        .corrupt = record->corrupt,
        .checked_at = record->checked_at,
        .rounds_alike = record->rounds_alike,
        .redo_from = new_run ? 0 : record->redo_from,
        .first_map = record->first_map,
        .last_evicted_map = record->last_evicted_map};
    coord->poison.presave_step = NEVER;
    coord->recovery.known_plan = coord->recovery.recorded_plan = record->plan;
    remember_former(coord, record);
    coord->record.lineage.starts = coord->starts;
    EACH (start, &record->lineage, starts)
        if (coord->record.lineage.starts_count < LINEAGE_MAX)
            coord->starts[coord->record.lineage.starts_count++] = *start;
    EACH (checkpoint, record, checkpoints) {
        checkpoints_append(coord, checkpoint);
        coord->head = checkpoint->id.state.step;
    }
    coord->random = config->random;
    EACH (run_id, record, previous_runs)
        remember_run(coord, *run_id);
    if (text_is_set(record->shared_dir) && config->shared_dir == NULL)
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "the last run had " SHARED_DIR_NAME
                    " %s, and this one has none, so that copy falls behind",
                    record->shared_dir);
    history_begin(coord, config->history, new_run);
    goodput_restore(coord);
    admission_adopt(coord, &record->spec);
    settle_threads(coord, record);
    /* A new run may be of another program, whose maps mean something else. */
    maps_restore(coord, config->maps, new_run);
    if (!config->new_cluster)
        membership_restore(coord, record);
    coord_revise(coord);
    return coord;
}

void coord_free(struct coord *coord)
{
    EACH_WITH_DISK (node, coord)
        message_unref(node->message);
    checkpoints_clear(coord);
    free(coord->copy_index.items);
    free(coord->import.waiting_for);
    free(coord->database_problem);
    poison_clear(&coord->poison);
    drift_clear(&coord->drift);
    arena_free(coord->former.arena);
    free(coord->failure_after_stop);
    maps_clear(&coord->maps);
    generations_clear(&coord->generation);
    free(coord->nodes);
    commit_log_clear(&coord->staleness_log);
    arena_free(coord->spec_arena);
    arena_free(coord->current.arena);
    arena_free(coord->next.arena);
    free(coord->stored.keep.saves);
    free(coord->storing.keep.saves);
    free(coord->waiting_for);
    free(coord->reason);
    free(coord->first_error);
    free(coord->first_fault);
    series_clear(&coord->history.series_list);
    free(coord);
}

bool coord_is_due(struct coord *coord, uint64_t at_ms)
{
    if (at_ms > coord->now_ms)
        coord->wake_at_ms = min_u64(coord->wake_at_ms, at_ms);
    return at_ms <= coord->now_ms;
}

void coord_send(struct coord *coord, enum action_kind kind, uint64_t target, struct message message)
{
    message.envelope = (struct envelope){.job_id = coord->record.job_id, .plan = coord->fence};
    outbox_send(coord->outbox, kind, target, &message);
}

void coord_tell(struct coord *coord, struct event event)
{
    event.step = coord->head;
    event.loss = coord->progress.loss;
    event.lr = coord->progress.lr;
    coord_send(coord, TO_DATABASE, 0, (struct message){MSG_EVENT, .event = event});
    faults_on_event(coord, &event);
}

void coord_event(struct coord *coord, enum event_kind kind, const char *node, const char *worker,
                 const char *format, ...)
{
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    coord_tell(coord, (struct event){.kind = kind, .node = node, .worker = worker, .text = text});
}

uint64_t coord_revise(struct coord *coord)
{
    return ++coord->record.revision;
}

void coord_request_stop(struct coord *coord)
{
    if (!coord->stopping && !job_has_ended(coord->outcome))
        coord_event(coord, EVENT_JOB_STOPPING, NULL, NULL, "stopping%s",
                    coord->current.plan.shares > 0 ? " after this step, with a checkpoint" : "");
    coord->stopping = true;
}

void coord_conclude(struct coord *coord, enum job_state outcome, bool with_state,
                    const char *reason)
{
    if (job_has_ended(coord->outcome))
        return;
    coord->outcome = outcome;
    coord->ends_with_state = with_state;
    if (text_is_set(reason))
        coord->reason = xformat("%s", reason);
}

/* One record is in flight at a time. Changes made meanwhile go into the next. */
static void store_if_changed(struct coord *coord)
{
    if (coord->store_in_flight || coord->stored.revision == coord->record.revision)
        return;
    struct arena *arena = or_abort(arena_new());
    struct record record = coord->record;
    record.status = status_build(coord, true, arena);
    keep_former(coord, &record);
    /* A change that is under way may be waiting for a silent node. */
    bool undecided = coord->phase == PHASE_PREPARING || coord->phase == PHASE_FENCING;
    /* Without any member, the next coordinator would take this run for one that has ended. */
    bool all_silent = count_nodes_up(coord) == 0 && !job_has_ended(coord->outcome);
    /* In async mode, a silent node may have the last worker that could save the servers' state. */
    bool awaited = undecided || all_silent || coord_is_async(coord);
    EACH (node, coord, nodes)
        if (node_is_up(node) || node->had_slots ||
            (awaited && node->state == NODE_DOWN &&
             coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS))
            *APPEND(&record, members) =
                (struct member){node->name, node->incarnation, node->had_slots};
    coord_send(coord, TO_DATABASE, 0, (struct message){MSG_RECORD, .record = record});
    free(record.members);
    arena_free(arena);

    coord->storing =
        (struct stored){record.revision, coord->spec_digest, {.run_id = record.run_id}};
    EACH (checkpoint, &record, checkpoints)
        *APPEND(&coord->storing.keep, saves) = checkpoint->id;
    coord->store_in_flight = true;
}

static void on_stored(struct coord *coord)
{
    bool news = coord->storing.spec_digest != coord->stored.spec_digest ||
                codec_digest(&keep_schema, &coord->storing.keep) !=
                    codec_digest(&keep_schema, &coord->stored.keep);
    free(coord->stored.keep.saves);
    coord->stored = coord->storing;
    coord->storing = (struct stored){0};
    coord->store_in_flight = false;
    maps_on_stored(coord);
    EACH_WITH_DISK (node, coord)
        if (news && node_is_up(node))
            send_heartbeat_reply(coord, node);
}

struct status coord_status(struct coord *coord, struct arena *arena)
{
    return status_build(coord, false, arena);
}

static void send_status(struct coord *coord, uint64_t client)
{
    struct arena *arena = or_abort(arena_new());
    coord_send(coord, TO_CLIENT, client,
               (struct message){MSG_STATUS, .status = coord_status(coord, arena)});
    arena_free(arena);
}

static void on_stop_client(struct coord *coord, uint64_t client)
{
    bool known = false;
    EACH (other, coord, stop_clients)
        known |= *other == client;
    if (!known && coord->stop_clients_count < MAX_STOP_CLIENTS)
        coord->stop_clients[coord->stop_clients_count++] = client;
    coord_request_stop(coord);
    send_status(coord, client);
}

static bool is_asked(const struct node *node, const struct output *request)
{
    size_t length = strlen(node->name);
    const char *dot =
        request->kind != OUTPUT_CHECKUP ? strrchr(request->name, '.') : strchr(request->name, '\0');
    return dot == request->name + length && strncmp(request->name, node->name, length) == 0;
}

static void on_ask_output(struct coord *coord, struct output request, uint64_t client)
{
    request.client = client;
    EACH (node, coord, nodes) {
        if (node_is_up(node) && is_asked(node, &request)) {
            coord_send(coord, TO_NODE, node->incarnation,
                       (struct message){MSG_ASK_OUTPUT, .ask_output = request});
            return;
        }
    }
    request.error = request.kind != OUTPUT_CHECKUP
                        ? "no node that is up has such a worker; `paceline status` lists them"
                        : "the node is no longer up; see `paceline events`";
    request.pending = false;
    coord_send(coord, TO_CLIENT, client, (struct message){MSG_OUTPUT, .output = request});
}

static void on_ask_trace(struct coord *coord, struct trace request, uint64_t client)
{
    request.client = client;
    request.intervals_count = 0;
    EACH (node, coord, nodes) {
        if (node_is_up(node) && strcmp(node->name, request.node) == 0) {
            coord_send(coord, TO_NODE, node->incarnation,
                       (struct message){MSG_ASK_TRACE, .ask_trace = request});
            return;
        }
    }
    request.error = "it is no longer up";
    coord_send(coord, TO_CLIENT, client, (struct message){MSG_TRACE, .trace = request});
}

static void greet(struct coord *coord, uint64_t client)
{
    const struct job_options *options = &coord->options;
    struct cluster_info cluster_info = {options->version, options->listens_on, options->plain_bulk};
    EACH (node, coord, nodes) {
        cluster_info.nodes_down += node->state == NODE_DOWN;
        if (node_is_up(node) && node->message != NULL)
            *APPEND(&cluster_info, nodes) =
                (struct peer_info){node->name, node->heartbeat->address, node->heartbeat->token};
    }
    coord_send(coord, TO_CLIENT, client,
               (struct message){MSG_CLUSTER_INFO, .cluster_info = cluster_info});
    free(cluster_info.nodes);
}

static void on_message(struct coord *coord, struct message *message, uint64_t from)
{
    if (message->type == MSG_HEARTBEAT)
        membership_on_heartbeat(coord, message);
    if (message->type == MSG_SPEC && message->envelope.job_id == coord->record.job_id)
        admission_on_spec(coord, message);
    if (message->type == MSG_MAP_ASK && message->envelope.job_id == coord->record.job_id)
        maps_take_ask(coord, message);
    if (message->type == MSG_JOB)
        recovery_on_job(coord, message);
    if (message->type == MSG_DRAIN)
        membership_drain(coord, message->drain.text);
    if (message->type == MSG_MANIFEST && message->envelope.job_id == coord->record.job_id)
        import_on_manifest(coord, &message->manifest);
    catalog_on_message(coord, message, from);
    if (message->type == MSG_ASK_SAVE)
        schedule_ask(coord, message->ask_save.step);
    if (message->type == MSG_ASK_STATUS || message->type == MSG_DRAIN ||
        message->type == MSG_ASK_SAVE)
        send_status(coord, from);
    if (message->type == MSG_STOP)
        on_stop_client(coord, from);
    if (message->type == MSG_ASK_CLUSTER_INFO)
        greet(coord, from);
    if (message->type == MSG_ASK_OUTPUT)
        on_ask_output(coord, message->ask_output, from);
    if (message->type == MSG_OUTPUT)
        coord_send(coord, TO_CLIENT, message->output.client, *message);
    if (message->type == MSG_ASK_TRACE)
        on_ask_trace(coord, message->ask_trace, from);
    if (message->type == MSG_TRACE)
        coord_send(coord, TO_CLIENT, message->trace.client, *message);
}

/* Brokers serve each other until no worker is left anywhere. */
static void dismiss_when_done(struct coord *coord)
{
    EACH (node, coord, nodes) {
        if (!node_is_member(node))
            continue;
        if (node->heartbeat->plan != coord->current.plan.number)
            return;
        EACH (worker, node->heartbeat, workers)
            if (!worker->gone)
                return;
    }
    if (!outcome_is_final(coord))
        return;
    /* Nodes that go now do not take their copies out of the record. */
    coord->replication.closed = true;
    coord->leases.pinned_until_ms = 0;
    EACH_WITH_DISK (node, coord) {
        if (node_is_member(node)) {
            node->dismissed = true;
            send_heartbeat_reply(coord, node);
        }
    }
}

static void wind_down(struct coord *coord)
{
    while (coord->stop_clients_count > 0)
        send_status(coord, coord->stop_clients[--coord->stop_clients_count]);
    dismiss_when_done(coord);
    if (count_nodes_up(coord) > 0)
        return;
    if (!coord->closing)
        coord_revise(coord);
    coord->closing = true;
    if (coord->stored.revision == coord->record.revision) {
        coord->exited = true;
        outbox_do(coord->outbox, DO_EXIT, coord->outcome == JOB_FAILED ? EXIT_FAILED : 0, NULL);
    }
}

uint64_t coord_job_id(const struct coord *coord)
{
    return coord->record.job_id;
}

bool coord_has_dismissed_all(const struct coord *coord)
{
    return coord->replication.closed;
}

uint64_t coord_pause_ms(const struct coord *coord)
{
    return max_u64(coord->options.least_pause_ms, coord->nodes_count / NODES_PER_PAUSE_MS);
}

uint64_t coord_step(struct coord *coord, const struct coord_event *event)
{
    if (coord->exited)
        return NEVER;
    uint64_t last_step_ms = coord->now_ms;
    coord->now_ms = event->now_ms;
    coord->wake_at_ms = event->now_ms + HEARTBEAT_MS;
    membership_discount_absence(coord, last_step_ms);
    uint64_t due_ms = coord->advanced_ms + coord_pause_ms(coord);
    bool early = event->kind == COORD_MESSAGE && coord->now_ms < due_ms;
    coord->reply_cache.fresh &= early;
    if (event->kind == COORD_MESSAGE)
        on_message(coord, event->message, event->from);
    if (early)
        return due_ms;
    coord->advanced_ms = coord->now_ms;
    if (event->kind == COORD_STORED)
        on_stored(coord);
    coord->signalled |= event->kind == COORD_STOP;
    if (event->kind == COORD_STOP)
        coord_request_stop(coord);
    if (event->kind == COORD_REFUSED)
        coord_event(coord, EVENT_NODE_REFUSED, NULL, NULL, "%s", event->text);
    if (event->kind == COORD_HANGUP)
        membership_on_hangup(coord, event->from);
    if (event->kind == COORD_DATABASE_PROBLEM) {
        free(coord->database_problem);
        coord->database_problem = event->text == NULL ? NULL : xformat("%s", event->text);
    }
    membership_advance(coord);
    archive_advance(coord);
    coord->reply_cache.fresh = false;
    drift_advance(coord);
    ranks_advance(coord);
    generation_advance(coord);
    shared_dir_advance(coord);
    replication_advance(coord);
    poison_advance(coord);
    admission_advance(coord);
    connectivity_advance(coord);
    streams_advance(coord);
    shards_advance(coord);
    balance_advance(coord);
    change_advance(coord);
    faults_advance(coord);
    history_advance(coord);
    if (job_has_ended(coord->current.plan.outcome) && coord->phase == PHASE_STEADY)
        wind_down(coord);
    store_if_changed(coord);
    if (coord->outbox->out_of_memory)
        out_of_memory();
    return coord->wake_at_ms;
}

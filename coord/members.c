/* Which nodes are there, as their reports and their silence tell. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/must.h"
#include "common/text.h"
#include "coord/core.h"

/* After a node's connection has closed: time to answer on a new one, and more where a false alarm
 * would end a group. */
enum { RECONNECT_MS = 40, GROUP_RECONNECT_MS = 3 * HEARTBEAT_MS };

/* A heartbeat that TCP has to send again, perhaps twice, is late by some round trips. */
enum { RESEND_TRIPS = 8 };

/* In times coord_pause_ms(). */
enum { ANSWER_PAUSES = 8, RESEND_PAUSES = 15 };

static const struct report no_report;

struct node *members_find(const struct coord *coord, uint64_t incarnation)
{
    EACH_WITH_DISK (node, coord)
        if (node->incarnation == incarnation && incarnation != 0)
            return node;
    return NULL;
}

uint32_t members_up(const struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, coord, nodes)
        count += node_is_up(node);
    return count;
}

bool members_have_all_reported(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_up(node) && node->message == NULL)
            return false;
    return !recovery_is_asking(coord);
}

bool members_have_applied(const struct coord *coord, struct state_name name)
{
    EACH (node, coord, nodes)
        EACH (worker, node->report, workers)
            if (node_is_member(node) && names_equal(worker->applied, name))
                return true;
    return false;
}

static int by_name(const void *name, const void *node)
{
    return strverscmp(name, ((const struct node *)node)->name);
}

static struct node *find_by_name(const struct coord *coord, const char *name)
{
    return coord->nodes_count == 0
               ? NULL
               : bsearch(name, coord->nodes, coord->nodes_count, sizeof *coord->nodes, by_name);
}

static bool has_departed(const struct node *node)
{
    return !node_is_up(node) && !node->holder;
}

static bool forget_oldest(struct coord *coord, uint64_t heard_before_ms)
{
    struct node *oldest = NULL;
    EACH (node, coord, nodes)
        if (has_departed(node) && (oldest == NULL || node->heard_at_ms < oldest->heard_at_ms))
            oldest = node;
    if (oldest == NULL || oldest->heard_at_ms >= heard_before_ms)
        return false;
    message_unref(oldest->message);
    size_t after = (size_t)(coord->nodes + --coord->nodes_count - oldest);
    memmove(oldest, oldest + 1, after * sizeof *oldest);
    coord->departed_nodes++;
    return true;
}

/* Until the long deadline, one may still be waited for. */
static void forget_departed(struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, coord, nodes)
        count += has_departed(node);
    while (count-- > DEPARTED_SHOWN && coord->now_ms > LONG_DEADLINE_MS &&
           !rounds_are_fixed(coord) && forget_oldest(coord, coord->now_ms - LONG_DEADLINE_MS))
        continue;
}

void members_forget_all(struct coord *coord)
{
    EACH (node, coord, nodes)
        message_unref(node->message);
    coord->nodes_count = coord->world_size = 0;
}

/* NULL if the job is full. */
static struct node *add_node(struct coord *coord, const char *name, uint64_t incarnation)
{
    if (coord->nodes_count == MAX_NODES && !forget_oldest(coord, NEVER))
        return NULL;
    struct node *node = APPEND(coord, nodes);
    for (; node > coord->nodes && strverscmp(node[-1].name, name) > 0; node--)
        node[0] = node[-1];
    *node = (struct node){
        .incarnation = incarnation, .report = &no_report, .heard_at_ms = coord->now_ms};
    snprintf(node->name, sizeof node->name, "%s", name);
    return node;
}

void members_expect(struct coord *coord, struct member member)
{
    struct node *node = find_by_name(coord, member.name);
    if (node == NULL)
        node = add_node(coord, member.name, member.incarnation);
    else if (node->message == NULL)
        node->incarnation = member.incarnation;
    if (node != NULL && node->incarnation == member.incarnation)
        node->holder = member.holder;
}

/* They count as up until they have been silent, so that the first plan leaves nobody out. */
void members_recall(struct coord *coord, const struct record *record)
{
    EACH (member, record, members)
        members_expect(coord, *member);
    if (record->members_count == 0)
        return;

    coord->faults = record->status.faults;
    if (text_is_set(record->status.first_fault))
        coord->first_fault = must_format("%s", record->status.first_fault);
    /* The last coordinator may have died with the brokers frozen. */
    coord->must_change = true;
    coord_event(coord, EVENT_COORDINATOR_RESTARTED, NULL, NULL, "the coordinator has restarted");
}

void members_guide(struct coord *coord, const struct node *node)
{
    const struct round_state *round = &coord->round;
    bool keeps_volume = volume_is_kept_by(coord, node);
    struct advice *advice = &coord->advice;
    if (!advice->fresh) {
        struct roll roll = ranks_roll(coord);
        *advice = (struct advice){coord_pause_ms(coord) > 0, patience_ms(coord),
                                  shards_staleness(coord), codec_digest(&roll_schema, &roll)};
        free(roll.nodes);
    }
    struct guide guide = {
        .answers = node->report->number,
        .freeze = coord->freeze,
        .spec_digest = coord->stored.spec_digest,
        .notes_taken = node->notes_taken,
        .readings_taken = node->readings_taken,
        .max_restarts = coord->options.max_restarts,
        .threads = coord->options.exact ? coord->record.threads : 0,
        .ranking = {node->ranks, node->ranked ? coord->world_size : 0},
        .round = {round->number, round->failures, round->fixed, round->over, round->broken},
        .roll = node->ranked && node->report->roll != advice->roll_digest ? ranks_roll(coord)
                                                                          : (struct roll){0},
        .patience_ms = advice->patience_ms,
        .hang_timeout_ms = coord->options.hang_timeout_ms,
        .async = coord_is_async(coord),
        .rounds = coord->options.rounds,
        .staleness = advice->staleness,
        .drain = node->drain,
        .keep = catalog_keep(coord),
        .chores = (struct chore *)node->duties.chores,
        .chores_count = node->duties.chores_count,
        .volume = keeps_volume ? coord->record.volume : NULL,
        .volume_term = coord->volume.term,
        .verification = coord->leases.verification,
        .dismissed = node->dismissed,
        .head = node->report->plan == base_last_plan(coord) ? coord->head : 0,
        .archive = coord->archive.incarnation,
        .saver_step = node->incarnation == coord->saver_node ? coord->head : 0,
        .coordinator = coord->random,
        .resumed_from = coord->record.resumed_from,
        .mark = node == &coord->archive ? (struct volume_mark){0} : volume_mark(coord)};
    coord_send(coord, TO_NODE, node->incarnation, (struct message){MSG_GUIDE, .guide = guide});
    free(guide.keep.saves);
    free(guide.roll.nodes);
}

void members_drain(struct coord *coord, const char *name)
{
    struct node *node = find_by_name(coord, name);
    if (node == NULL || !node_is_up(node))
        return;
    node->drain = true;
    members_guide(coord, node);
}

void members_on_hangup(struct coord *coord, uint64_t incarnation)
{
    struct node *node = members_find(coord, incarnation);
    if (node == NULL || node == &coord->archive || !node_is_up(node) || node->hung_up_ms != 0)
        return;
    node->hung_up_ms = coord->now_ms;
    coord_send(coord, TO_NODE, incarnation, (struct message){.type = MSG_PROBE});
}

static void announce_arrival(struct coord *coord, const char *name, const struct report *report)
{
    coord_event(coord, EVENT_NODE_JOINED, name, NULL, "%s joined, with %u worker%s", name,
                report->workers_count, plural(report->workers_count));
    coord_revise(coord);
}

/* The node that the report is from, or NULL if it has no place. */
static struct node *seat(struct coord *coord, const struct report *report, uint64_t incarnation)
{
    struct node *node = find_by_name(coord, report->name);
    if (node != NULL && node->incarnation == incarnation)
        return report->number > node->report->number && node->state != NODE_LEFT ? node : NULL;
    if (node != NULL && same_folder(node->incarnation, incarnation) &&
        incarnation < node->incarnation)
        return NULL;
    if (node != NULL && node_is_up(node) && !same_folder(node->incarnation, incarnation)) {
        coord_send(coord, TO_NODE, incarnation,
                   (struct message){MSG_GUIDE, .guide = {.name_taken = true}});
        return NULL;
    }
    if (node == NULL) {
        if ((node = add_node(coord, report->name, incarnation)) == NULL) {
            coord_send(coord, TO_NODE, incarnation,
                       (struct message){MSG_GUIDE, .guide = {.full = true}});
            return NULL;
        }
    } else {
        if (node_is_up(node) && node->message != NULL)
            coord_event(coord, EVENT_NODE_LOST, node->name, NULL, "%s died and has been restarted",
                        node->name);
        node->state = NODE_DOWN;
        chronicle_on_node(coord, node);
        message_unref(node->message);
        *node = (struct node){.incarnation = incarnation,
                              .report = &no_report,
                              .heard_at_ms = coord->now_ms,
                              .ranks = node->ranks};
        snprintf(node->name, sizeof node->name, "%s", report->name);
    }
    announce_arrival(coord, node->name, report);
    return node;
}

void members_take_notes(struct coord *coord, struct node *node)
{
    EACH (note, node->report, notes) {
        if (note->number <= node->notes_taken)
            continue;
        node->notes_taken = note->number;
        coord_tell(coord, (struct event){.kind = note->kind,
                                         .node = node->name,
                                         .worker = note->worker,
                                         .text = note->text,
                                         .cause = note->cause});
        rollback_on_note(coord, note);
        if (note->kind == EVENT_WORKER_DIED)
            blame_on_note(coord, node, note);
    }
}

/* What a node knows, and a coordinator that has restarted does not. */
static void learn_from(struct coord *coord, const struct report *report)
{
    const struct checkpoint *newest = publish_newest(coord);
    if (job_has_ended(report->outcome))
        coord_conclude(coord, report->outcome,
                       report->outcome != JOB_FAILED && newest != NULL &&
                           newest->id.state.step == report->head,
                       report->reason);
    if (report->wants_stop)
        coord_request_stop(coord);
    if (coord->stop_at == 0)
        coord->stop_at = report->stop_at;
    bool has_spec = report->server.book.state.plan != 0;
    if (has_spec)
        coord->started = coord->trained = true;
    EACH (worker, report, workers) {
        if (worker->holds.plan != 0)
            coord->started = coord->trained = true;
        has_spec |= worker->admitted;
        if (coord->first_error == NULL && text_is_set(worker->error))
            coord->first_error = must_format("%s", worker->error);
    }
    if (has_spec && coord->spec_digest == 0) {
        coord->spec_digest = codec_digest(&spec_schema, &coord->record.spec);
        coord_revise(coord);
    }
}

static void update_state(struct coord *coord, struct node *node)
{
    const struct report *report = node->report;
    if (report->exiting) {
        if (!job_has_ended(coord->outcome))
            coord_event(coord, EVENT_NODE_LEFT, node->name, NULL, "%s has left", node->name);
        node->state = NODE_LEFT;
        node->holder = false;
        return;
    }
    /* A deaf node would never answer a freeze, so its reports are no sign of life. */
    if (report->deaf && node->state == NODE_DOWN)
        return;
    if (!report->deaf) {
        node->heard_at_ms = coord->now_ms;
        node->hung_up_ms = 0;
    }
    if (node->state == NODE_DOWN)
        coord_event(coord, EVENT_NODE_JOINED, node->name, NULL, "%s is back", node->name);
    node->state = report->draining ? NODE_DRAINING : NODE_UP;
}

/* No worker is admitted before the job's spec has been stored. */
static bool is_credible(const struct coord *coord, const struct report *report)
{
    EACH (worker, report, workers)
        if ((worker->admitted || worker->holds.plan != 0) && coord->record.spec.total_steps == 0)
            return false;
    return (report->server.book.state.plan == 0 || coord->record.spec.total_steps != 0) &&
           node_name_is_valid(report->name) && report->workers_count <= MAX_NODE_WORKERS &&
           report->depots_count <= DEPOT_KINDS;
}

void members_on_report(struct coord *coord, struct message *message)
{
    const struct report *report = &message->report;
    const struct envelope *envelope = &message->envelope;
    if (!recovery_admits(coord, message))
        return;
    if (strcmp(report->name, ARCHIVE_NAME) == 0) {
        archive_on_report(coord, message);
        return;
    }
    if (!is_credible(coord, report))
        return;
    struct node *node = seat(coord, report, envelope->sender);
    if (node == NULL ||
        (node->message != NULL && report->workers_count != node->report->workers_count))
        return;
    /* The millisecond makes up for clocks that run at different speeds. */
    uint64_t since_ms = min_u64(report->clock_ms - node->report->clock_ms, coord->now_ms) + 1;
    node->sent_at_ms =
        node->message == NULL ? coord->now_ms : min_u64(coord->now_ms, node->sent_at_ms + since_ms);
    message_unref(node->message);
    node->message = message_ref(message);
    node->report = report;
    node->reported_at_ms = coord->now_ms;
    overview_on_report(coord, node);
    members_take_notes(coord, node);
    learn_from(coord, report);
    update_state(coord, node);
    chronicle_on_report(coord, node);
    chronicle_on_node(coord, node);
    rounds_on_report(coord, node);
    ranks_on_report(coord, node);
    census_on_report(coord, node);
    outcome_on_progress(coord);
    drift_on_report(coord, node);
    leavers_on_report(coord, node);
    schedule_on_report(coord, node);
    adoption_warn_of_strangers(coord, node);
    /* In a large job the answers cost the most. News does not wait for them. */
    if (coord->now_ms >= node->answered_ms + ANSWER_PAUSES * coord_pause_ms(coord)) {
        node->answered_ms = coord->now_ms;
        members_guide(coord, node);
    }
    const struct plan *plan = &coord->current.plan;
    /* A large plan may still be on its way. */
    if (report->frozen == plan->number && report->plan < plan->number &&
        coord->now_ms >= node->plan_sent_ms + RESEND_PAUSES * coord_pause_ms(coord))
        change_send_plan(coord, node);
}

static void give_up_on(struct coord *coord, struct node *node)
{
    node->state = node->dismissed ? NODE_LEFT : NODE_DOWN;
    node->stock = coord->outlook.due_ms = 0;
    chronicle_on_node(coord, node);
    if (node->dismissed)
        return;
    struct error cause;
    struct error text;
    uint64_t silent_ms = coord->now_ms - node->heard_at_ms + (node->report->deaf ? SILENCE_MS : 0);
    if (node->hung_up_ms != 0)
        error_set(&cause, "%s has died or lost its connection", node->name);
    else
        error_set(&cause, "%s has %s for %.1f seconds", node->name,
                  node->report->deaf ? "not heard the coordinator" : "been silent",
                  (double)silent_ms / 1000);
    error_set(&text, "%s, and is left out", cause.text);
    coord_tell(coord, (struct event){.kind = EVENT_NODE_LOST,
                                     .node = node->name,
                                     .text = text.text,
                                     .cause = cause.text});
}

/* If we were frozen ourselves, the silence was ours. */
void members_excuse_silence(struct coord *coord, uint64_t last_step_ms)
{
    if (coord->now_ms - last_step_ms <= 2 * (uint64_t)HEARTBEAT_MS)
        return;
    EACH_WITH_DISK (node, coord)
        if (node_is_up(node))
            node->heard_at_ms = node->reported_at_ms = coord->now_ms;
}

void members_advance(struct coord *coord)
{
    forget_departed(coord);
    uint64_t silence_ms = patience_with_silence_ms(coord);
    uint64_t reconnect_ms = coord->round.fixed ? GROUP_RECONNECT_MS : RECONNECT_MS;
    EACH (node, coord, nodes) {
        if (!node_is_up(node))
            continue;
        uint64_t delay_ms =
            min_u64(RESEND_TRIPS * min_u64(node->report->round_trip_ms, SILENCE_MS), SILENCE_MS);
        if (coord_is_due(coord, node->heard_at_ms + silence_ms + delay_ms) ||
            (node->hung_up_ms != 0 && coord_is_due(coord, node->hung_up_ms + reconnect_ms)))
            give_up_on(coord, node);
    }
}

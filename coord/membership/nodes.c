/* Which nodes are there, as their reports and their silence tell. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/core.h"

/* After a node's connection has closed: time to answer on a new one, and more where a false alarm
 * would end a group. */
enum { RECONNECT_MS = 40, GROUP_RECONNECT_MS = 3 * HEARTBEAT_MS };

/* A heartbeat that TCP has to send again, perhaps twice, is late by some round trips. */
enum { RESEND_TRIPS = 8 };

/* In times coord_pause_ms(). */
enum { ANSWER_PAUSES = 8, RESEND_PAUSES = 15 };

static const struct heartbeat no_heartbeat;

struct node *find_node(const struct coord *coord, uint64_t incarnation)
{
    EACH_WITH_DISK (node, coord)
        if (node->incarnation == incarnation && incarnation != 0)
            return node;
    return NULL;
}

uint32_t count_nodes_up(const struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, coord, nodes)
        count += node_is_up(node);
    return count;
}

bool membership_has_heard_all(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_up(node) && node->message == NULL)
            return false;
    return !recovery_is_asking(coord);
}

bool any_worker_has_applied(const struct coord *coord, struct state_version name)
{
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && versions_equal(worker->applied, name))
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
    return !node_is_up(node) && !node->had_slots;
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
           !ranks_are_fixed(coord) && forget_oldest(coord, coord->now_ms - LONG_DEADLINE_MS))
        continue;
}

void membership_clear(struct coord *coord)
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
        .incarnation = incarnation, .heartbeat = &no_heartbeat, .heard_at_ms = coord->now_ms};
    snprintf(node->name, sizeof node->name, "%s", name);
    return node;
}

void membership_expect(struct coord *coord, struct member member)
{
    struct node *node = find_by_name(coord, member.name);
    if (node == NULL)
        node = add_node(coord, member.name, member.incarnation);
    else if (node->message == NULL)
        node->incarnation = member.incarnation;
    if (node != NULL && node->incarnation == member.incarnation)
        node->had_slots = member.had_slots;
}

/* They count as up until they have been silent, so that the first plan leaves nobody out. */
void membership_restore(struct coord *coord, const struct record *record)
{
    EACH (member, record, members)
        membership_expect(coord, *member);
    if (record->members_count == 0)
        return;

    coord->faults = record->status.faults;
    if (text_is_set(record->status.first_fault))
        coord->first_fault = xformat("%s", record->status.first_fault);
    /* The last coordinator may have died with the brokers frozen. */
    coord->must_change = true;
    coord_event(coord, EVENT_COORDINATOR_RESTARTED, NULL, NULL, "the coordinator has restarted");
}

void send_heartbeat_reply(struct coord *coord, const struct node *node)
{
    const struct generation_state *generation = &coord->generation;
    bool writes_shared_dir = shared_dir_is_written_by(coord, node);
    struct reply_cache *reply_cache = &coord->reply_cache;
    if (!reply_cache->fresh) {
        struct rank_table rank_table = ranks_rank_table(coord);
        *reply_cache = (struct reply_cache){coord_pause_ms(coord) > 0, patience_ms(coord),
                                            shards_staleness(coord),
                                            codec_digest(&rank_table_schema, &rank_table)};
        free(rank_table.nodes);
    }
    struct heartbeat_reply heartbeat_reply = {
        .answers = node->heartbeat->number,
        .fence = coord->fence,
        .spec_digest = coord->stored.spec_digest,
        .events_acked = node->events_acked,
        .metrics_acked = node->metrics_acked,
        .max_restarts = coord->options.max_restarts,
        .threads = coord->options.exact ? coord->record.threads : 0,
        .ranking = {node->ranks, node->ranked ? coord->world_size : 0},
        .generation = {generation->number, generation->failures, generation->fixed,
                       generation->over, generation->broken},
        .rank_table = node->ranked && node->heartbeat->rank_table != reply_cache->rank_table_digest
                          ? ranks_rank_table(coord)
                          : (struct rank_table){0},
        .patience_ms = reply_cache->patience_ms,
        .hang_timeout_ms = coord->options.hang_timeout_ms,
        .async = coord_is_async(coord),
        .wire_bf16 = coord->options.wire_bf16,
        .staleness = reply_cache->staleness,
        .drain = node->drain,
        .keep = catalog_keep(coord),
        .copy_tasks = (struct copy_task *)node->tasks.copy_tasks,
        .copy_tasks_count = node->tasks.copy_tasks_count,
        .shared_dir = writes_shared_dir ? coord->record.shared_dir : NULL,
        .shared_dir_term = coord->shared_dir.term,
        .verification = coord->leases.verification,
        .dismissed = node->dismissed,
        .head = node->heartbeat->plan == last_plan_with_base(coord) ? coord->head : 0,
        .archive = coord->archive.incarnation,
        .saver_step = node->incarnation == coord->saver_node ? coord->head : 0,
        .coordinator = coord->random,
        .resumed_from = coord->record.resumed_from,
        .mark = node == &coord->archive ? (struct shared_dir_mark){0} : shared_dir_mark(coord)};
    coord_send(coord, TO_NODE, node->incarnation,
               (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = heartbeat_reply});
    free(heartbeat_reply.keep.saves);
    free(heartbeat_reply.rank_table.nodes);
}

void membership_drain(struct coord *coord, const char *name)
{
    struct node *node = find_by_name(coord, name);
    if (node == NULL || !node_is_up(node))
        return;
    node->drain = true;
    send_heartbeat_reply(coord, node);
}

void membership_on_hangup(struct coord *coord, uint64_t incarnation)
{
    struct node *node = find_node(coord, incarnation);
    if (node == NULL || node == &coord->archive || !node_is_up(node) || node->hung_up_ms != 0)
        return;
    node->hung_up_ms = coord->now_ms;
    coord_send(coord, TO_NODE, incarnation, (struct message){.type = MSG_PROBE});
}

static void announce_arrival(struct coord *coord, const char *name,
                             const struct heartbeat *heartbeat)
{
    coord_event(coord, EVENT_NODE_JOINED, name, NULL, "%s joined, with %u worker%s", name,
                heartbeat->workers_count, plural(heartbeat->workers_count));
    coord_revise(coord);
}

/* The node that the report is from, or NULL if it has no place. */
static struct node *find_or_admit(struct coord *coord, const struct heartbeat *heartbeat,
                                  uint64_t incarnation)
{
    struct node *node = find_by_name(coord, heartbeat->name);
    if (node != NULL && node->incarnation == incarnation)
        return heartbeat->number > node->heartbeat->number && node->state != NODE_LEFT ? node
                                                                                       : NULL;
    if (node != NULL && same_folder(node->incarnation, incarnation) &&
        incarnation < node->incarnation)
        return NULL;
    if (node != NULL && node_is_up(node) && !same_folder(node->incarnation, incarnation)) {
        coord_send(coord, TO_NODE, incarnation,
                   (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = {.name_taken = true}});
        return NULL;
    }
    if (node == NULL) {
        if ((node = add_node(coord, heartbeat->name, incarnation)) == NULL) {
            coord_send(coord, TO_NODE, incarnation,
                       (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = {.full = true}});
            return NULL;
        }
    } else {
        if (node_is_up(node) && node->message != NULL)
            coord_event(coord, EVENT_NODE_LOST, node->name, NULL, "%s died and has been restarted",
                        node->name);
        node->state = NODE_DOWN;
        history_on_node(coord, node);
        message_unref(node->message);
        *node = (struct node){.incarnation = incarnation,
                              .heartbeat = &no_heartbeat,
                              .heard_at_ms = coord->now_ms,
                              .ranks = node->ranks};
        snprintf(node->name, sizeof node->name, "%s", heartbeat->name);
    }
    announce_arrival(coord, node->name, heartbeat);
    return node;
}

void membership_take_events(struct coord *coord, struct node *node)
{
    EACH (node_event, node->heartbeat, node_events) {
        if (node_event->number <= node->events_acked)
            continue;
        node->events_acked = node_event->number;
        coord_tell(coord, (struct event){.kind = node_event->kind,
                                         .node = node->name,
                                         .worker = node_event->worker,
                                         .text = node_event->text,
                                         .cause = node_event->cause});
        rollback_on_node_event(coord, node_event);
        if (node_event->kind == EVENT_WORKER_DIED)
            poison_on_node_event(coord, node, node_event);
    }
}

/* What a node knows, and a coordinator that has restarted does not. */
static void learn_from(struct coord *coord, const struct heartbeat *heartbeat)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (job_has_ended(heartbeat->outcome))
        coord_conclude(coord, heartbeat->outcome,
                       heartbeat->outcome != JOB_FAILED && newest != NULL &&
                           newest->id.state.step == heartbeat->head,
                       heartbeat->reason);
    if (heartbeat->wants_stop)
        coord_request_stop(coord);
    if (coord->stop_at == 0)
        coord->stop_at = heartbeat->stop_at;
    bool has_spec = heartbeat->server.commit_log.state.plan != 0;
    if (has_spec)
        coord->started = coord->trained = true;
    EACH (worker, heartbeat, workers) {
        if (worker->holds.plan != 0)
            coord->started = coord->trained = true;
        has_spec |= worker->admitted;
        if (coord->first_error == NULL && text_is_set(worker->error))
            coord->first_error = xformat("%s", worker->error);
    }
    if (has_spec && coord->spec_digest == 0) {
        coord->spec_digest = codec_digest(&spec_schema, &coord->record.spec);
        coord_revise(coord);
    }
}

static void update_state(struct coord *coord, struct node *node)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    if (heartbeat->exiting) {
        if (!job_has_ended(coord->outcome))
            coord_event(coord, EVENT_NODE_LEFT, node->name, NULL, "%s has left", node->name);
        node->state = NODE_LEFT;
        node->had_slots = false;
        return;
    }
    /* A deaf node would never answer a freeze, so its reports are no sign of life. */
    if (heartbeat->deaf && node->state == NODE_DOWN)
        return;
    if (!heartbeat->deaf) {
        node->heard_at_ms = coord->now_ms;
        node->hung_up_ms = 0;
    }
    if (node->state == NODE_DOWN)
        coord_event(coord, EVENT_NODE_JOINED, node->name, NULL, "%s is back", node->name);
    node->state = heartbeat->draining ? NODE_DRAINING : NODE_UP;
}

/* No worker is admitted before the job's spec has been stored. */
static bool is_credible(const struct coord *coord, const struct heartbeat *heartbeat)
{
    EACH (worker, heartbeat, workers)
        if ((worker->admitted || worker->holds.plan != 0) && coord->record.spec.total_steps == 0)
            return false;
    return (heartbeat->server.commit_log.state.plan == 0 || coord->record.spec.total_steps != 0) &&
           node_name_is_valid(heartbeat->name) && heartbeat->workers_count <= MAX_NODE_WORKERS &&
           heartbeat->storages_count <= STORAGE_KINDS;
}

void membership_on_heartbeat(struct coord *coord, struct message *message)
{
    const struct heartbeat *heartbeat = &message->heartbeat;
    const struct envelope *envelope = &message->envelope;
    if (!recovery_admits(coord, message))
        return;
    if (strcmp(heartbeat->name, ARCHIVE_NAME) == 0) {
        archive_on_heartbeat(coord, message);
        return;
    }
    if (!is_credible(coord, heartbeat))
        return;
    struct node *node = find_or_admit(coord, heartbeat, envelope->sender);
    if (node == NULL ||
        (node->message != NULL && heartbeat->workers_count != node->heartbeat->workers_count))
        return;
    /* The millisecond makes up for clocks that run at different speeds. */
    uint64_t since_ms = min_u64(heartbeat->clock_ms - node->heartbeat->clock_ms, coord->now_ms) + 1;
    node->sent_at_ms =
        node->message == NULL ? coord->now_ms : min_u64(coord->now_ms, node->sent_at_ms + since_ms);
    message_unref(node->message);
    node->message = message_ref(message);
    node->heartbeat = heartbeat;
    node->last_heartbeat_ms = coord->now_ms;
    progress_on_heartbeat(coord, node);
    membership_take_events(coord, node);
    learn_from(coord, heartbeat);
    update_state(coord, node);
    history_on_heartbeat(coord, node);
    history_on_node(coord, node);
    generation_on_heartbeat(coord, node);
    ranks_on_heartbeat(coord, node);
    copy_index_on_heartbeat(coord, node);
    outcome_on_progress(coord);
    drift_on_heartbeat(coord, node);
    leavers_on_heartbeat(coord, node);
    schedule_on_heartbeat(coord, node);
    import_warn_of_foreign(coord, node);
    /* In a large job the answers cost the most. News does not wait for them. */
    if (coord->now_ms >= node->answered_ms + ANSWER_PAUSES * coord_pause_ms(coord)) {
        node->answered_ms = coord->now_ms;
        send_heartbeat_reply(coord, node);
    }
    const struct plan *plan = &coord->current.plan;
    /* A large plan may still be on its way. */
    if (heartbeat->fenced == plan->number && heartbeat->plan < plan->number &&
        coord->now_ms >= node->plan_sent_ms + RESEND_PAUSES * coord_pause_ms(coord))
        change_send_plan(coord, node);
}

static void give_up_on(struct coord *coord, struct node *node)
{
    node->state = node->dismissed ? NODE_LEFT : NODE_DOWN;
    node->stock = coord->replication.due_ms = 0;
    history_on_node(coord, node);
    if (node->dismissed)
        return;
    struct error cause;
    struct strbuf text;
    uint64_t silent_ms =
        coord->now_ms - node->heard_at_ms + (node->heartbeat->deaf ? SILENCE_MS : 0);
    if (node->hung_up_ms != 0)
        error_set(&cause, "%s has died or lost its connection", node->name);
    else
        error_set(&cause, "%s has %s for %.1f seconds", node->name,
                  node->heartbeat->deaf ? "not heard the coordinator" : "been silent",
                  (double)silent_ms / 1000);
    strbuf_set(&text, "%s, and is left out", cause.text);
    coord_tell(coord, (struct event){.kind = EVENT_NODE_LOST,
                                     .node = node->name,
                                     .text = text.text,
                                     .cause = cause.text});
}

/* If we were frozen ourselves, the silence was ours. */
void membership_discount_absence(struct coord *coord, uint64_t last_step_ms)
{
    if (coord->now_ms - last_step_ms <= 2 * (uint64_t)HEARTBEAT_MS)
        return;
    EACH_WITH_DISK (node, coord)
        if (node_is_up(node))
            node->heard_at_ms = node->last_heartbeat_ms = coord->now_ms;
}

void membership_advance(struct coord *coord)
{
    forget_departed(coord);
    uint64_t silence_ms = patience_with_silence_ms(coord);
    uint64_t reconnect_ms = coord->generation.fixed ? GROUP_RECONNECT_MS : RECONNECT_MS;
    EACH (node, coord, nodes) {
        if (!node_is_up(node))
            continue;
        uint64_t delay_ms =
            min_u64(RESEND_TRIPS * min_u64(node->heartbeat->round_trip_ms, SILENCE_MS), SILENCE_MS);
        if (coord_is_due(coord, node->heard_at_ms + silence_ms + delay_ms) ||
            (node->hung_up_ms != 0 && coord_is_due(coord, node->hung_up_ms + reconnect_ms)))
            give_up_on(coord, node);
    }
}

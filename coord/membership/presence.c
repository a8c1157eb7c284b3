#include "coord/membership/presence.h"

#include "common/util/assert.h"
#include "common/util/text.h"
#include "coord/job/events.h"
#include "coord/job/record.h"
#include "coord/membership/nodes.h"

/* A node whose connection has closed gets this long to answer on a new one. It gets longer where a
 * false alarm would end a group. */
enum { RECONNECT_MS = 40, GROUP_RECONNECT_MS = 3 * HEARTBEAT_MS };

/* A heartbeat that TCP has to send again, perhaps twice, is late by some round trips. */
enum { RESEND_TRIPS = 8 };

/* No worker is admitted before the job's spec has been stored. */
static bool is_credible(const struct coord *coord, const struct heartbeat *heartbeat)
{
    EACH (worker, heartbeat, workers)
        if ((worker->admitted || worker->holds.plan != 0) &&
            coord->job.record.spec.total_steps == 0)
            return false;
    return (heartbeat->server.commit_log.state.plan == 0 ||
            coord->job.record.spec.total_steps != 0) &&
           node_name_is_valid(heartbeat->name) && heartbeat->workers_count <= MAX_NODE_WORKERS &&
           heartbeat->storages_count <= STORAGE_KINDS;
}

static void announce_arrival(struct coord *coord, const char *name,
                             const struct heartbeat *heartbeat)
{
    events_emit(coord, EVENT_NODE_JOINED, name, NULL, "%s joined, with %u worker%s", name,
                heartbeat->workers_count, plural(heartbeat->workers_count));
    record_revise(coord);
}

static enum arrival turn_away(struct coord *coord, uint64_t incarnation,
                              struct heartbeat_reply reply)
{
    context_send(coord, TO_NODE, incarnation,
                 (struct message){MSG_HEARTBEAT_REPLY, .heartbeat_reply = reply});
    return ARRIVAL_IGNORED;
}

static bool is_news(const struct node *node, const struct heartbeat *heartbeat)
{
    return heartbeat->number > node->heartbeat->number && node->state != NODE_LEFT &&
           (node->message == NULL || heartbeat->workers_count == node->heartbeat->workers_count);
}

enum arrival presence_identify(struct coord *coord, const struct message *message,
                               struct node **sender)
{
    const struct heartbeat *heartbeat = &message->heartbeat;
    uint64_t incarnation = message->envelope.sender;
    if (!is_credible(coord, heartbeat))
        return ARRIVAL_IGNORED;
    struct node *node = *sender = nodes_find_by_name(coord, heartbeat->name);
    if (node == NULL) {
        *sender = nodes_add(coord, heartbeat->name, incarnation);
        if (*sender == NULL)
            return turn_away(coord, incarnation, (struct heartbeat_reply){.full = true});
        announce_arrival(coord, heartbeat->name, heartbeat);
        return ARRIVAL_ACCEPTED;
    }
    if (node->incarnation == incarnation)
        return is_news(node, heartbeat) ? ARRIVAL_ACCEPTED : ARRIVAL_IGNORED;
    if (same_folder(node->incarnation, incarnation) && incarnation < node->incarnation)
        return ARRIVAL_IGNORED;
    if (node_is_up(node) && !same_folder(node->incarnation, incarnation))
        return turn_away(coord, incarnation, (struct heartbeat_reply){.name_taken = true});
    if (node_is_up(node) && node->message != NULL)
        events_emit(coord, EVENT_NODE_LOST, node->name, NULL, "%s died and has been restarted",
                    node->name);
    node->state = NODE_DOWN;
    return ARRIVAL_RESTARTED;
}

void presence_replace(struct coord *coord, struct node *node, const struct message *message)
{
    struct range ranks = node->ranks;
    ASSERT(node->state == NODE_DOWN);
    message_unref(node->message);
    nodes_reset(coord, node, message->heartbeat.name, message->envelope.sender);
    node->ranks = ranks;
    announce_arrival(coord, node->name, &message->heartbeat);
}

void presence_keep_heartbeat(struct coord *coord, struct node *node, struct message *message)
{
    const struct heartbeat *heartbeat = &message->heartbeat;
    /* The extra millisecond makes up for clocks that run at different speeds. */
    uint64_t since_ms = min_u64(heartbeat->clock_ms - node->heartbeat->clock_ms, coord->now_ms) + 1;
    node->sent_at_ms =
        node->message == NULL ? coord->now_ms : min_u64(coord->now_ms, node->sent_at_ms + since_ms);
    message_unref(node->message);
    node->message = message_ref(message);
    node->heartbeat = heartbeat;
    node->last_heartbeat_ms = coord->now_ms;
}

void presence_update_state(struct coord *coord, struct node *node)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    if (heartbeat->exiting) {
        if (!job_has_ended(coord->job.outcome))
            events_emit(coord, EVENT_NODE_LEFT, node->name, NULL, "%s has left", node->name);
        node->state = NODE_LEFT;
        node->had_slots = false;
        return;
    }
    /* A deaf node would never answer a fence, so its heartbeats are no sign of life. */
    if (heartbeat->deaf && node->state == NODE_DOWN)
        return;
    if (!heartbeat->deaf) {
        node->heard_at_ms = coord->now_ms;
        node->hung_up = node->was_long_silent = false;
    }
    if (node->state == NODE_DOWN)
        events_emit(coord, EVENT_NODE_JOINED, node->name, NULL, "%s is back", node->name);
    node->state = heartbeat->draining ? NODE_DRAINING : NODE_UP;
}

void presence_on_hangup(struct coord *coord, uint64_t incarnation)
{
    struct node *node = nodes_find(coord, incarnation);
    if (node == NULL || node == &coord->membership.archive || !node_is_up(node) || node->hung_up)
        return;
    node->hung_up = true;
    node->hung_up_ms = coord->now_ms;
    context_send(coord, TO_NODE, incarnation, (struct message){.type = MSG_PROBE});
}

void presence_take_account(struct coord *coord, const char *lost_node, uint64_t silent_ms)
{
    const struct node *lost = lost_node == NULL ? NULL : nodes_find_by_name(coord, lost_node);
    if (lost != NULL)
        presence_on_hangup(coord, lost->incarnation);
    /* The silence may have been the place's, so the nodes still get a moment to find us. */
    uint64_t credit_ms = min_u64(silent_ms, LONG_DEADLINE_MS - EXPIRY_MS);
    EACH (node, &coord->membership, nodes) {
        node->heard_at_ms -= min_u64(node->heard_at_ms, credit_ms);
        node->was_long_silent = credit_ms > 0;
    }
}

void presence_discount_absence(struct coord *coord, uint64_t last_step_ms)
{
    if (coord->now_ms - last_step_ms <= 2 * (uint64_t)HEARTBEAT_MS)
        return;
    EACH_WITH_DISK (node, coord)
        if (node_is_up(node))
            node->heard_at_ms = node->last_heartbeat_ms = coord->now_ms;
}

bool presence_expire(struct coord *coord, struct node *node, uint64_t silence_ms)
{
    if (!node_is_up(node))
        return false;
    uint64_t reconnect_ms = coord->membership.generation.fixed ? GROUP_RECONNECT_MS : RECONNECT_MS;
    uint64_t delay_ms =
        min_u64(RESEND_TRIPS * min_u64(node->heartbeat->round_trip_ms, SILENCE_MS), SILENCE_MS);
    if (!context_is_due(coord, node->heard_at_ms + silence_ms + delay_ms) &&
        !(node->hung_up && context_is_due(coord, node->hung_up_ms + reconnect_ms)))
        return false;
    node->state = node->dismissed ? NODE_LEFT : NODE_DOWN;
    return true;
}

void presence_report_loss(struct coord *coord, const struct node *node)
{
    ASSERT(!node_is_up(node));
    if (node->dismissed)
        return;
    struct strbuf cause;
    struct strbuf text;
    uint64_t silent_ms =
        coord->now_ms - node->heard_at_ms + (node->heartbeat->deaf ? SILENCE_MS : 0);
    if (node->hung_up)
        strbuf_set(&cause, "%s has died or lost its connection", node->name);
    else
        strbuf_set(&cause, "%s has %s for %.1f seconds", node->name,
                   node->heartbeat->deaf ? "not heard the coordinator" : "been silent",
                   (double)silent_ms / 1000);
    strbuf_set(&text, "%s, and is left out", cause.text);
    events_emit_full(coord, (struct event){.kind = EVENT_NODE_LOST,
                                           .node = node->name,
                                           .text = text.text,
                                           .cause = cause.text});
}

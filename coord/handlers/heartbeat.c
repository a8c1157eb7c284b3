#include "coord/handlers/heartbeat.h"

#include <string.h>

#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/import.h"
#include "coord/checkpoint/schedule.h"
#include "coord/handlers/reply.h"
#include "coord/integrity/drift.h"
#include "coord/integrity/rollback.h"
#include "coord/job/events.h"
#include "coord/job/lifecycle.h"
#include "coord/job/progress.h"
#include "coord/membership/archive.h"
#include "coord/membership/generation.h"
#include "coord/membership/nodes.h"
#include "coord/membership/presence.h"
#include "coord/membership/ranks.h"
#include "coord/monitor/goodput.h"
#include "coord/monitor/history.h"
#include "coord/monitor/staleness.h"
#include "coord/monitor/throughput.h"
#include "coord/plan/takeover.h"
#include "coord/policy/leavers.h"
#include "coord/policy/poison.h"
#include "coord/policy/stragglers.h"

static void take_progress(struct coord *coord, const struct node *node)
{
    struct progress_news news = progress_on_heartbeat(coord, node->heartbeat);
    if (news.is_current)
        staleness_on_commit_log(coord, &node->heartbeat->server.commit_log);
    if (news.has_loss)
        throughput_report_progress(coord);
    if (news.head_moved)
        goodput_on_step(coord, node);
    if (news.has_more_steps)
        throughput_on_step(coord);
}

/* A broker repeats each node event until a reply has acknowledged it. */
static void take_node_events(struct coord *coord, struct node *node)
{
    EACH (node_event, node->heartbeat, node_events) {
        if (node_event->number <= node->replies.events_acked)
            continue;
        node->replies.events_acked = node_event->number;
        events_emit_full(coord, (struct event){.kind = node_event->kind,
                                               .node = node->name,
                                               .worker = node_event->worker,
                                               .text = node_event->text,
                                               .cause = node_event->cause});
        if (node_event->kind == EVENT_GRADIENT_NOT_FINITE &&
            rollback_on_bad_gradient(coord, node_event->blamed.step))
            schedule_ask(coord, coord->job.head);
        if (node_event->kind == EVENT_WORKER_DIED)
            poison_on_worker_death(coord, node, node_event);
    }
}

static void take_from_archive(struct coord *coord, struct message *message)
{
    if (!archive_on_heartbeat(coord, message))
        return;
    take_node_events(coord, &coord->membership.archive);
    copy_index_on_heartbeat(coord, &coord->membership.archive);
    reply_send(coord, &coord->membership.archive);
}

static void take_from_node(struct coord *coord, struct message *message)
{
    struct node *node = NULL;
    enum arrival arrival = presence_identify(coord, message, &node);
    if (arrival == ARRIVAL_IGNORED)
        return;
    if (arrival == ARRIVAL_RESTARTED) {
        history_on_node(coord, node);
        presence_replace(coord, node, message);
    }
    if (node->is_inherited && node->message == NULL)
        lifecycle_resume_ending(coord);
    presence_keep_heartbeat(coord, node, message);
    /* The head moves first, since events are stamped with it and deaths are judged by it. */
    take_progress(coord, node);
    take_node_events(coord, node);
    /* Whether the job has ended decides whether a node's exit is worth an event. */
    lifecycle_on_heartbeat(coord, node->heartbeat);
    presence_update_state(coord, node);
    history_on_heartbeat(coord, node);
    history_on_node(coord, node);
    /* The node's ranks count only if they are of the current generation. */
    generation_on_heartbeat(coord, node);
    ranks_on_heartbeat(coord, node);
    copy_index_on_heartbeat(coord, node);
    progress_track_furthest(coord);
    drift_on_heartbeat(coord, node);
    leavers_on_heartbeat(coord, node);
    schedule_on_heartbeat(coord, node);
    import_warn_of_foreign(coord, node);
    reply_to_heartbeat(coord, node);
}

void heartbeat_take(struct coord *coord, struct message *message)
{
    if (!takeover_screen_heartbeat(coord, message))
        return;
    if (strcmp(message->heartbeat.name, ARCHIVE_NAME) == 0)
        take_from_archive(coord, message);
    else
        take_from_node(coord, message);
}

void heartbeat_check_silence(struct coord *coord)
{
    nodes_forget_departed(coord);
    uint64_t silence_ms = stragglers_silence_ms(coord);
    EACH (node, &coord->membership, nodes) {
        if (!presence_expire(coord, node, silence_ms))
            continue;
        copy_index_on_absence(coord, node);
        history_on_node(coord, node);
        presence_report_loss(coord, node);
    }
    if (archive_expire(coord))
        copy_index_on_absence(coord, &coord->membership.archive);
}

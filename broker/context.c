#include "broker/context.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/util/xalloc.h"

enum { MAX_NODE_EVENTS = 64 };

bool broker_is_due(struct broker *broker, uint64_t at_ms)
{
    if (at_ms > broker->now_ms)
        broker_wake_at(broker, at_ms);
    return at_ms <= broker->now_ms;
}

void broker_wake_at(struct broker *broker, uint64_t at_ms)
{
    broker->wake_at_ms = min_u64(broker->wake_at_ms, at_ms);
}

void broker_wake_now(struct broker *broker)
{
    broker->wake_at_ms = broker->now_ms;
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

const struct plan_worker *broker_planned(const struct broker *broker, const struct worker *worker)
{
    const struct plan_node *node = plan_find_node(broker->plan, broker->config.incarnation);
    if (node == NULL || !worker->session.admitted ||
        node->workers[worker->index].start != worker->start)
        return NULL;
    return &node->workers[worker->index];
}

struct range broker_planned_slots(const struct broker *broker)
{
    const struct plan_node *node = plan_find_node(broker->plan, broker->config.incarnation);
    return node == NULL ? (struct range){0} : plan_node_slots(node);
}

void broker_raise_head(struct broker *broker, uint64_t step)
{
    broker->head = max_u64(broker->head, step);
}

void broker_set_progress(struct broker *broker, struct progress progress)
{
    broker->progress = progress;
}

void broker_fail(struct broker *broker, const char *reason)
{
    if (!broker->failed)
        outbox_do(broker->outbox, DO_LOG, LEVEL_ERROR, reason);
    broker->failed = true;
    broker->leave_at_ms = 0;
}

void broker_tell(struct broker *broker, const struct worker *worker, enum channel_role role,
                 const struct message *message)
{
    outbox_send(broker->outbox, TO_WORKER, worker_channel(worker->index, role), message);
}

void broker_tell_coord(struct broker *broker, struct message *message)
{
    message->envelope = broker->links.self;
    outbox_send(broker->outbox, TO_COORD, 0, message);
}

void heartbeat_soon(struct broker *broker)
{
    broker->heartbeat_at_ms = 0;
}

void heartbeat_by(struct broker *broker, uint64_t at_ms)
{
    broker->heartbeat_at_ms = min_u64(broker->heartbeat_at_ms, at_ms);
}

struct node_event *broker_add_event(struct broker *broker, enum event_kind kind,
                                    const struct worker *worker, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    heartbeat_soon(broker);
    /* In a flood of events the first ones name the cause, so the later ones are dropped. */
    if (broker->node_events.items_count == MAX_NODE_EVENTS)
        return NULL;
    struct node_event *event = xcalloc(1, sizeof *event);
    *event = (struct node_event){ack_queue_add(&broker->node_events, event), kind,
                                 worker == NULL ? NULL : worker->name, xformat("%s", text)};
    return event;
}

static void free_event(void *item)
{
    struct node_event *event = item;
    free((char *)event->text);
    free((char *)event->error);
    free((char *)event->cause);
    free(event);
}

void forget_acked_events(struct broker *broker, uint64_t acked)
{
    ack_queue_ack(&broker->node_events, acked, free_event);
}

struct comm_resources broker_comm_resources(struct broker *broker)
{
    return (struct comm_resources){&broker->links,
                                   &broker->results,
                                   &broker->scratch,
                                   broker->config.reducer,
                                   broker->last_reply->wire_bf16 ? WIRE_BFLOAT16 : WIRE_FLOAT32,
                                   broker->config.largest_chunk};
}

/* Any events for a broker. For a worker's, `who` is worker_channel() and `detail` the kind of exit.
 * In the setup, `who` is the node's incarnation and `detail` its number of workers. */
#include "broker/broker.h"
#include "tests/fuzz/scene.h"

struct node {
    struct broker *broker;
    struct outbox outbox;
    uint64_t now_ms;
    uint32_t workers_count;
    struct {
        bool running, linked[CHANNEL_ROLES];
    } workers[MAX_NODE_WORKERS];
    bool service_starting[STORAGE_KINDS], service_running[STORAGE_KINDS];
};

static void step(struct node *node, uint64_t delay_ms, struct broker_event event)
{
    event.now_ms = node->now_ms += delay_ms;
    broker_step(node->broker, &event);
    for (struct action *action; (action = outbox_take(&node->outbox)) != NULL;
         action_free(action)) {
        expect_readable(action);
        if (action->kind == TO_WORKER)
            expect(action->target / CHANNEL_ROLES < node->workers_count, "the worker exists");
        if (action->kind == DO_START_WORKER)
            node->workers[action->target].running = true;
        if (action->kind == DO_START_SERVICE)
            node->service_starting[action->target] = true;
    }
}

/* Clears the flag, and returns what it was. */
static bool take(bool *flag)
{
    bool was = *flag;
    *flag = false;
    return was;
}

/* Whether the real driver could emit the event now. If so, it is taken to have happened. */
static bool admit(struct node *node, const struct broker_event *event)
{
    struct message *message = event->message;
    bool *running = &node->workers[event->worker].running;
    bool *linked = node->workers[event->worker].linked;
    switch (event->kind) {
    case ON_COORD_MESSAGE:
    case ON_PEER_MESSAGE:
        if (message != NULL)
            span_drop(&message->rows);
        if (message != NULL && event->kind == ON_COORD_MESSAGE)
            span_drop(&message->data);
        return message != NULL;
    case ON_WORKER_MESSAGE:
        linked[event->role] |= *running && message != NULL && message->type == MSG_HELLO &&
                               message->hello.role == event->role;
        return message != NULL && linked[event->role];
    case ON_CHANNEL_CLOSED:
        return take(&linked[event->role]);
    case ON_WORKER_STARTED:
    case ON_WORKER_MUST_FINISH:
        return *running;
    case ON_WORKER_EXITED:
        return !linked[CHANNEL_JOB] && !linked[CHANNEL_GROUP] && take(running);
    case ON_WORKER_FAILS_JOB:
        return *running && message != NULL && message->type == MSG_HELLO;
    case ON_SERVICE_MESSAGE:
        return message != NULL && node->service_running[event->storage];
    case ON_SERVICE_STARTED:
        node->service_running[event->storage] |= node->service_starting[event->storage];
        return take(&node->service_starting[event->storage]);
    case ON_SERVICE_EXITED:
        return take(&node->service_running[event->storage]);
    default:
        return true;
    }
}

static void take_cue(struct node *node, const struct cue *cue)
{
    struct broker_event event = {cue->kind % (ON_DRAIN + 1),
                                 .message = cue_message(cue),
                                 .worker =
                                     cue->who / CHANNEL_ROLES % max_u64(node->workers_count, 1),
                                 .role = cue->who % CHANNEL_ROLES,
                                 .storage = cue->who % STORAGE_KINDS,
                                 .pid = 1,
                                 .exit = cue->detail % (EXIT_CANNOT_START + 1),
                                 .how = "died",
                                 .stderr_tail = "its last\nwords\n"};
    if (!admit(node, &event))
        event.kind = ON_TIME;
    step(node, cue->delay_ms, event);
    for (uint32_t i = 0; event.kind == ON_TIME && i < cue->detail % HEARTBEATS_LIMIT; i++)
        step(node, HEARTBEAT_MS, event);
    message_unref(event.message);
}

static void play(const struct scene *scene)
{
    if (scene->setup_count == 0)
        return;
    struct reducer reducer = reducer_inline();
    struct node node = {.workers_count = scene->setup->detail};
    node.broker = broker_new(&(struct broker_config){.name = "node",
                                                     .address = "node",
                                                     .incarnation = scene->setup->who,
                                                     .workers = node.workers_count,
                                                     .reducer = &reducer,
                                                     .memory = 1024 * MIB},
                             &node.outbox);
    EACH (cue, scene, cues)
        take_cue(&node, cue);
    broker_free(node.broker);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}

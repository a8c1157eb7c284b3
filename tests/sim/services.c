/* Drivers for the checkpoint stores. A disk that is set to crash takes its node along. */
#include "checkpoint/store/mark.h"
#include "tests/sim/sim.h"

static char *const folders[] = {"store", NULL};

static struct memory_disk *disk_of(struct sim *sim, struct sim_node *node, enum storage_kind kind)
{
    return kind == STORAGE_SHARED ? &sim->shared_dir : &node->disk;
}

static void tell_broker(struct sim *sim, struct sim_node *node, struct broker_event event)
{
    hosts_tell_broker(sim, node,
                      sim_local_delay(sim, &node->services[event.storage].life.last_out_ms), event);
}

static void start(struct sim *sim, struct sim_node *node, enum storage_kind kind)
{
    struct sim_service *service = &node->services[kind];
    service->life = (struct life){.alive = true, .number = service->life.number + 1};
    service->store =
        store_new(&disk_of(sim, node, kind)->disk, kind, folders, &service->pool, &service->outbox);
    tell_broker(sim, node, (struct broker_event){ON_SERVICE_STARTED, .storage = kind, .pid = 1});
}

void services_kill(struct sim *sim, struct sim_node *node, enum storage_kind kind)
{
    struct sim_service *service = &node->services[kind];
    if (!service->life.alive)
        return;
    service->life.alive = false;
    store_free(service->store);
    outbox_clear(&service->outbox);
    pool_clear(&service->pool);
    tell_broker(sim, node,
                (struct broker_event){ON_SERVICE_EXITED, .storage = kind, .how = "was killed"});
}

/* A node's own service does this, and here reaches only that node's disk. */
static void place_mark(struct sim *sim, struct sim_node *node, const struct shared_dir_mark *mark)
{
    struct error error;
    struct message reply = {.type = MSG_STORE_REPLY};
    struct outbox *outbox = &node->services[STORAGE_NODE].outbox;
    if (node->mount == MOUNT_HANGS) {
        node->services[STORAGE_NODE].life.paused_until_ms = NEVER;
        return;
    }
    if (node->mount == MOUNT_FAILS)
        reply.store_reply.error = "it is not mounted";
    else if (!mark_place(&sim->shared_dir.disk, mark, &reply.store_reply.sees_others, &error))
        reply.store_reply.error = error.text;
    outbox_send(outbox, TO_BROKER, 0, &reply);
    tell_broker(
        sim, node,
        (struct broker_event){ON_SERVICE_MESSAGE, .message = sim_decode(sim, outbox->actions)});
    outbox_clear(outbox);
}

static void serve(struct sim *sim, struct sim_node *node, enum storage_kind kind,
                  const struct message *request)
{
    struct sim_service *service = &node->services[kind];
    if (request->type == MSG_MARK) {
        place_mark(sim, node, &request->mark);
        return;
    }
    struct memory_disk *disk = disk_of(sim, node, kind);
    uint32_t files = disk->files_count;
    sim->shared_requests[request->type] += kind == STORAGE_SHARED;
    disk->fails_at =
        kind == STORAGE_NODE && node->crashes_in > 0 ? disk->operations + node->crashes_in : 0;
    disk->stays_dead = true;
    store_handle(service->store, request);
    if (kind == STORAGE_SHARED && request->envelope.term != 0 &&
        request->envelope.term != sim->place.term.id && disk->files_count != files)
        sim_fail(sim, "the place has changed on the order of a deposed coordinator");
    bool crashed = disk->fails_at != 0 && disk->operations >= disk->fails_at;
    if (disk->fails_at != 0)
        node->crashes_in =
            crashed || sim->now_ms >= sim->calm_at_ms ? 0 : disk->fails_at - disk->operations;
    disk->fails_at = 0;
    if (crashed) {
        sim_trace(sim, "%s loses power in a file operation", node->name);
        faults_cut_power(sim, node);
    }
    for (struct action *action; (action = sim_take(sim, &service->outbox)) != NULL;
         action_free(action))
        tell_broker(sim, node,
                    (struct broker_event){ON_SERVICE_MESSAGE, .storage = kind,
                                          .message = sim_decode(sim, action)});
    if (disk->files_count < files)
        ledger_check_checkpoints(sim);
}

void services_act(struct sim *sim, struct sim_node *node, const struct action *action)
{
    struct sim_event event = {.life = &node->life, .node = node, .storage = action->target};
    if (action->kind != TO_SERVICE) {
        event.kind = action->kind == DO_START_SERVICE ? SIM_SERVICE_START : SIM_SERVICE_KILL;
        sim_after(sim, 1, event);
        return;
    }
    event.kind = SIM_SERVICE_MESSAGE;
    event.life = &node->services[event.storage].life;
    event.message = sim_decode(sim, action);
    sim_after(sim, sim_local_delay(sim, &event.life->last_in_ms), event);
}

void services_handle(struct sim *sim, const struct sim_event *event)
{
    if (event->kind == SIM_SERVICE_START)
        start(sim, event->node, event->storage);
    if (event->kind == SIM_SERVICE_KILL)
        services_kill(sim, event->node, event->storage);
    if (event->kind == SIM_SERVICE_MESSAGE)
        serve(sim, event->node, event->storage, event->message);
}

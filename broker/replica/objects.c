#include "broker/replica/objects.h"

#include <utlist.h>

#include "broker/replica/transfer_routing.h"
#include "broker/transport/hearing.h"
#include "broker/transport/link.h"
#include "common/util/xalloc.h"

/* Each object is a mapping of its own, and a process may have only so many. */
enum { MAX_OBJECTS = 4096 };

static void drop(struct objects *objects, struct kept_object *object)
{
    DL_DELETE(objects->kept, object);
    objects->kept_count--;
    span_drop(&object->data);
    free(object);
}

/* A slow worker may still be reading one series when a quick one puts the first of the next. */
static void begin_series(struct objects *objects, uint64_t series)
{
    struct kept_object *object;
    struct kept_object *following;
    if (series == objects->series || series == objects->last_series)
        return;
    DL_FOREACH_SAFE (objects->kept, object, following)
        if (object->series != objects->series)
            drop(objects, object);
    objects->last_series = objects->series;
    objects->series = series;
}

static void answer(struct broker *broker, struct worker *worker, struct object_request request,
                   struct span data)
{
    broker_tell(broker, worker, CHANNEL_JOB,
                &(struct message){MSG_OBJECT, .object = request, .data = data});
}

void objects_on_put(struct broker *broker, struct worker *worker, const struct message *message)
{
    struct objects *objects = &broker->objects;
    struct object_request reply = {message->put_object.ticket};
    begin_series(objects, message->put_object.series);
    if (message->data.buffer != NULL && objects->kept_count < MAX_OBJECTS) {
        struct kept_object *object = xcalloc(1, sizeof *object);
        *object = (struct kept_object){++objects->last_number, message->put_object.series,
                                       broker->head, span_ref(message->data)};
        DL_APPEND(objects->kept, object);
        objects->kept_count++;
        reply.id = (struct object_id){broker->config.incarnation, object->number};
    }
    answer(broker, worker, reply, (struct span){0});
}

void objects_on_get(struct worker *worker, const struct object_request *request)
{
    worker->session.object_wait = (struct object_wait){true, *request};
}

struct span objects_find(const struct broker *broker, uint64_t number)
{
    const struct kept_object *object;
    DL_SEARCH_SCALAR(broker->objects.kept, object, number, number);
    return object == NULL ? (struct span){0} : object->data;
}

bool objects_on_fragment(struct broker *broker, const struct message *message)
{
    return transfer_receive(&broker->objects.transfer, message, &broker->states, broker->now_ms);
}

/* All workers that wait for an object share one copy of it. */
static void deliver(struct broker *broker, struct object_id id, struct span data)
{
    EACH (worker, broker, workers) {
        struct object_wait *wait = &worker->session.object_wait;
        if (!wait->waits || wait->request.id.node != id.node ||
            wait->request.id.number != id.number)
            continue;
        wait->waits = false;
        if (data.buffer == NULL)
            wait->request.id = (struct object_id){0};
        answer(broker, worker, wait->request, data);
    }
}

static void follow_transfer(struct broker *broker)
{
    struct transfer *transfer = &broker->objects.transfer;
    transfers_drive(broker, transfer);
    if (transfer->state <= TRANSFER_RUNNING)
        return;
    deliver(broker, (struct object_id){transfer->peer, transfer->fetch.object},
            transfer->state == TRANSFER_DONE ? transfer_data(transfer) : (struct span){0});
    transfer_reset(transfer);
}

/* A transfer would give a broken link some more time, and that again for each object. */
static bool is_out_of_reach(struct broker *broker, uint64_t node)
{
    const struct link *link = links_find(&broker->links, node);
    return link == NULL || link_broken_ms(link, broker->now_ms) >= SILENCE_MS;
}

void objects_advance(struct broker *broker)
{
    struct objects *objects = &broker->objects;
    while (objects->kept != NULL && objects->kept->head < broker->head)
        drop(objects, objects->kept);
    follow_transfer(broker);
    EACH (worker, broker, workers) {
        struct object_id id = worker->session.object_wait.request.id;
        if (!worker->session.object_wait.waits)
            continue;
        if (id.node == broker->config.incarnation) {
            deliver(broker, id, objects_find(broker, id.number));
        } else if (is_out_of_reach(broker, id.node)) {
            deliver(broker, id, (struct span){0});
        } else if (objects->transfer.state == TRANSFER_IDLE) {
            transfers_start(broker, &objects->transfer, id.node,
                            (struct fetch){.kind = BLOB_OBJECT, .object = id.number});
            follow_transfer(broker);
        }
    }
}

void objects_clear(struct broker *broker)
{
    while (broker->objects.kept != NULL)
        drop(&broker->objects, broker->objects.kept);
    transfer_reset(&broker->objects.transfer);
}

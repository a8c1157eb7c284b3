/* The worker's side of objects. Their answers overtake the commands that wait in the inbox. */
#include <string.h>
#include <utlist.h>

#include "worker/loop/loop.h"

static uint64_t begin_request(struct loop_objects *objects)
{
    message_unref(objects->answer);
    objects->answer = NULL;
    objects->asked = true;
    return ++objects->ticket;
}

bool loop_put_object(struct loop *loop, uint64_t series, const void *data, size_t size)
{
    struct span copy;
    struct error ignored;
    if (!pool_take(&loop->copy_pool, size, &copy, &ignored))
        return false;
    memcpy(span_bytes(copy), data, size);
    struct object_request request = {begin_request(&loop->objects), series};
    loop_tell(loop, (struct message){MSG_PUT_OBJECT, .put_object = request, .data = copy});
    span_drop(&copy);
    return true;
}

void loop_get_object(struct loop *loop, struct object_id id)
{
    struct object_request request = {begin_request(&loop->objects), .id = id};
    loop_tell(loop, (struct message){MSG_GET_OBJECT, .get_object = request});
}

enum loop_action loop_next_object(struct loop *loop)
{
    struct message *message;
    DL_FOREACH (loop->inbox, message) {
        if (message->type == MSG_END && message->end.ending != END_COMPLETE)
            return loop_take_end(loop, &message->end);
        if (message->type != MSG_OBJECT || message->object.ticket != loop->objects.ticket)
            continue;
        DL_DELETE(loop->inbox, message);
        loop->objects.answer = message;
        loop->objects.asked = false;
        return LOOP_OBJECT;
    }
    return LOOP_WAIT;
}

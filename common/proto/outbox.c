#include "common/proto/outbox.h"

#include <stdlib.h>
#include <string.h>
#include <utlist.h>

static struct action *add(struct outbox *outbox, enum action_kind kind, uint64_t target,
                          struct bytes bytes, bool complete)
{
    struct action *action = complete ? malloc(sizeof *action) : NULL;
    if (action == NULL) {
        outbox->out_of_memory = true;
        free(bytes.data);
        return NULL;
    }
    *action = (struct action){.kind = kind, .target = target, .bytes = bytes};
    DL_APPEND(outbox->actions, action);
    return action;
}

void outbox_send(struct outbox *outbox, enum action_kind kind, uint64_t target,
                 const struct message *message)
{
    struct bytes bytes = {0};
    bool complete = message_encode(message, &bytes);
    struct action *action = add(outbox, kind, target, bytes, complete);
    if (action != NULL) {
        action->connection = message->envelope.connection;
        action->data = span_ref(message->data);
        action->rows = span_ref(message->rows);
    }
}

static struct action *add_text(struct outbox *outbox, enum action_kind kind, uint64_t target,
                               const char *text)
{
    struct bytes bytes = {0};
    bool complete = text == NULL || bytes_append(&bytes, text, strlen(text) + 1);
    return add(outbox, kind, target, bytes, complete);
}

void outbox_do(struct outbox *outbox, enum action_kind kind, uint64_t target, const char *text)
{
    add_text(outbox, kind, target, text);
}

void outbox_connect(struct outbox *outbox, uint64_t peer, uint32_t connection, const char *address)
{
    struct action *action = add_text(outbox, DO_CONNECT, peer, address);
    if (action != NULL)
        action->connection = connection;
}

void outbox_hang_up(struct outbox *outbox, uint64_t peer, uint32_t connection)
{
    struct action *action = add_text(outbox, DO_HANG_UP, peer, NULL);
    if (action != NULL)
        action->connection = connection;
}

struct action *outbox_take(struct outbox *outbox)
{
    struct action *action = outbox->actions;
    if (action != NULL)
        DL_DELETE(outbox->actions, action);
    return action;
}

void action_free(struct action *action)
{
    span_drop(&action->data);
    span_drop(&action->rows);
    free(action->bytes.data);
    free(action);
}

void outbox_clear(struct outbox *outbox)
{
    while (outbox->actions != NULL)
        action_free(outbox_take(outbox));
}

struct message *action_message(const struct action *action, struct error *error)
{
    struct message *message = message_decode(action->bytes.data, action->bytes.size, error);
    if (message != NULL) {
        message->data = span_ref(action->data);
        message->rows = span_ref(action->rows);
    }
    return message;
}

/* `paceline drain`. */
#include <poll.h>
#include <string.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "common/os/log.h"
#include "common/util/text.h"

enum { POLL_MS = 50 };

struct drain {
    const char *name;
    uint32_t pid; /* Of the node once it has been seen up, since another may take its name. */
    bool over;
    struct error said;
};

static const struct node_status *find_node(const struct status *status, const char *name)
{
    EACH (node, status, nodes)
        if (strcmp(node->name, name) == 0)
            return node;
    return NULL;
}

static bool follow(struct drain *drain, const struct status *status, struct error *error)
{
    const struct node_status *node = find_node(status, drain->name);
    if (node == NULL && drain->pid == 0)
        return FAIL(error, "the job has no node %s; `paceline status` lists them", drain->name);
    /* A coordinator that has taken over knows nothing of a node that had left. */
    drain->over = node == NULL || node->state == NODE_LEFT;
    if (drain->over) {
        printf("%s has left\n", drain->name);
        return true;
    }
    if (node->state == NODE_DOWN)
        return FAIL(error,
                    "%s is down, so it cannot hand its work on; start it again, or let the job go "
                    "on without it",
                    drain->name);
    if (drain->pid != 0 && node->pid != drain->pid)
        return FAIL(error,
                    "%s has been started again, and is still in the job; drain it again, or stop "
                    "whatever restarts it",
                    drain->name);
    drain->pid = node->pid;
    if (text_is_set(status->reason) && strcmp(status->reason, drain->said.text) != 0) {
        error_set(&drain->said, "%s", status->reason);
        log_info("draining: %s", drain->said.text);
    }
    return true;
}

int command_drain(const struct options *options)
{
    struct client client;
    struct drain drain = {options->operands[0]};
    struct message request = {MSG_DRAIN, .drain = {drain.name}};
    bool ok = true;
    client_open(&client, options);
    while (ok && !drain.over) {
        struct message *message = client_ask_status(&client, &request, drain.pid != 0);
        ok = message != NULL && follow(&drain, &message->status, &client.error);
        const struct node_status *node = ok ? find_node(&message->status, drain.name) : NULL;
        if (node != NULL && node->state == NODE_DRAINING)
            request = (struct message){.type = MSG_ASK_STATUS};
        message_unref(message);
        poll(NULL, 0, ok && !drain.over ? POLL_MS : 0);
    }
    return client_close(&client, ok);
}

#include "cli/client.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/folder.h"
#include "common/must.h"
#include "coord/database.h"

enum { PATIENCE_MS = 5000, REPEAT_MS = 250, STARTING_PAUSE_MS = 20 };

void client_open(struct client *client, const struct options *options)
{
    *client = (struct client){.coord = options->coord, .net = net_new()};
    if (options->coord.host[0] == '\0')
        client->dir = options_dir(options);
}

int client_close(struct client *client, bool ok)
{
    net_close(client->socket);
    net_free(client->net);
    if (ok && (fflush(stdout) != 0 || ferror(stdout)))
        ok = FAIL(&client->error, "cannot write the output: %s", strerror(errno));
    if (!ok)
        say("%s", client->error.text);
    return ok ? 0 : EXIT_FAILED;
}

bool client_is_live(const struct client *client)
{
    return client->dir == NULL || folder_lock_holder(client->dir, COORD_LOCK) != 0 ||
           folder_lock_holder(client->dir, RUN_LOCK) != 0 ||
           folder_lock_holder(client->dir, NODE_LOCK) != 0;
}

/* A job that is just starting has no address yet, or still its last run's. */
static bool dial(struct client *client)
{
    struct address address = client->coord;
    struct address numeric;
    if (client->dir != NULL) {
        char *text = file_tail(path_format("%s/" ADDRESS_FILE, client->dir).text,
                               sizeof(struct address_text), &client->error);
        if (text != NULL)
            text[strcspn(text, "\n")] = '\0';
        bool found = text != NULL && address_parse(text, &address, &client->error);
        free(text);
        if (!found)
            return false;
    }
    if (client->socket != NULL && address.port == client->coord.port)
        return true;
    net_close(client->socket);
    client->coord = address;
    client->socket =
        !address_resolve(&address, &numeric, &client->error)
            ? NULL
            : net_dial(client->net, NET_CONTROL, &numeric, random_id(), &client->error);
    return client->socket != NULL;
}

struct message *client_listen(struct client *client, enum message_type answer, uint64_t deadline_ms)
{
    do {
        struct arrival arrival;
        zmq_pollitem_t item = net_poll_item(client->socket);
        net_poll(&item, 1, deadline_ms);
        while (net_receive(client->socket, &arrival)) {
            if (arrival.message != NULL && arrival.message->type == answer)
                return arrival.message;
            if (arrival.other_version)
                client->error = arrival.error;
            message_unref(arrival.message);
        }
    } while (clock_now_ms() < deadline_ms);
    return NULL;
}

struct message *client_ask(struct client *client, const struct message *request,
                           enum message_type answer)
{
    client->error.text[0] = '\0';
    for (uint64_t deadline = clock_now_ms() + PATIENCE_MS; clock_now_ms() < deadline;) {
        if (!client_is_live(client)) {
            error_set(&client->error, "no job is running in %s", client->dir);
            return NULL;
        }
        if (!dial(client) && client->dir == NULL)
            return NULL;
        if (client->socket == NULL) {
            poll(NULL, 0, STARTING_PAUSE_MS);
            continue;
        }
        client->error.text[0] = '\0';
        net_send_message(client->socket, 0, request);
        struct message *message = client_listen(client, answer, clock_now_ms() + REPEAT_MS);
        if (message != NULL || client->error.text[0] != '\0')
            return message;
    }
    if (client->error.text[0] == '\0')
        error_set(&client->error,
                  "no coordinator answers at %s; check the address, and that the job is running",
                  address_format(&client->coord).text);
    return NULL;
}

/* The stored status is from a moment at which there still were processes. */
static void mark_as_past(struct status *status, bool live)
{
    status->samples_per_second = 0;
    status->saving = false;
    if (!job_has_ended(status->state)) {
        status->state = live ? JOB_WAITING : JOB_STOPPED;
        status->reason = live ? "the coordinator does not answer; this is what it last stored"
                              : "the coordinator is not running; this is what it last stored";
    }
    if (live)
        return;
    status->coordinator.pid = 0;
    EACH (node, status, nodes) {
        node->pid = node->checkpoint_pid = 0;
        if (node->state != NODE_LEFT)
            node->state = NODE_DOWN;
        EACH (worker, node, workers) {
            worker->pid = worker->slots = 0;
            if (worker->state != WORKER_LEFT)
                worker->state = WORKER_DEAD;
        }
    }
}

struct message *client_status(struct client *client)
{
    struct message *message =
        client_ask(client, &(struct message){.type = MSG_ASK_STATUS}, MSG_STATUS);
    if (message != NULL || client->dir == NULL)
        return message;
    bool live = client_is_live(client);
    struct error error;
    struct record record;
    struct database *database = database_open(client->dir, false, &error);
    message = must_alloc(1, sizeof *message);
    *message = (struct message){MSG_STATUS, .arena = must(arena_new()), .references = 1};
    if (database != NULL && database_read_record(database, &record, message->arena, &error)) {
        message->status = record.status;
        mark_as_past(&message->status, live);
    } else {
        if (!live)
            client->error = error;
        message_unref(message);
        message = NULL;
    }
    database_close(database);
    return message;
}

struct message *client_ask_status(struct client *client, const struct message *request,
                                  bool seen_running)
{
    struct message *message = client_ask(client, request, MSG_STATUS);
    if (message == NULL && seen_running && !client_is_live(client))
        message = client_status(client);
    return message;
}

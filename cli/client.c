#include "cli/client.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/net/probe.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/xalloc.h"

enum { PATIENCE_MS = 5000, REPEAT_MS = 250, PROBE_AFTER_MS = 500, STARTING_PAUSE_MS = 20 };

/* If a place's record looks old, its coordinator is still asked, but briefly, since that may be the
 * fault of a clock. */
enum { SHORT_PATIENCE_MS = 750 };

static bool has_open_term(struct client *client)
{
    return place_reader_refresh(&client->reader, &client->error) &&
           client->reader.record.term.id != 0 && !client->reader.record.term.is_over;
}

static bool explain_no_job(struct client *client)
{
    return client_has_place(client) && !client->reader.has_read
               ? false
               : FAIL(&client->error, "no job is running in %s", client->dir);
}

struct database *client_open_database(struct client *client, struct error *error)
{
    return client_has_place(client) ? place_reader_load(&client->reader, error)
                                    : database_open(client->dir, false, error);
}

static bool read_stored_record(struct client *client, struct record *record, struct arena *arena,
                               struct error *error)
{
    if (client_has_place(client))
        return place_reader_decode(&client->reader, record, arena, error) &&
               place_reader_has_job(&client->reader, error);
    struct database *database = database_open(client->dir, false, error);
    bool ok = database != NULL && database_read_record(database, record, arena, error);
    database_close(database);
    return ok;
}

void client_open(struct client *client, const struct options *options)
{
    *client = (struct client){options, .net = net_new(&client->key)};
    if (options->coord.host[0] == '\0')
        client->dir = options_dir(options);
    if (client->dir != NULL)
        place_reader_open(&client->reader, client->dir);
}

int client_close(struct client *client, bool ok)
{
    net_close(client->socket);
    net_free(client->net);
    place_reader_close(&client->reader);
    if (ok && (fflush(stdout) != 0 || ferror(stdout)))
        ok = FAIL(&client->error, "cannot write the output: %s", strerror(errno));
    if (!ok)
        log_error("%s", client->error.text);
    return ok ? 0 : EXIT_FAILED;
}

bool client_write(struct client *client, const char *path, const char *text)
{
    FILE *file = fopen(path, "we");
    bool ok = file != NULL && fputs(text, file) >= 0;
    ok = (file == NULL || fclose(file) == 0) && ok;
    return ok ||
           FAIL(&client->error, "cannot write %s: %s; choose another place", path, strerror(errno));
}

/* One coordinator may just have resigned, and the next be about to take over. */
static bool is_being_handed_over(const struct client *client)
{
    const struct place_record *record = &client->reader.record;
    return record->term.is_over && !job_has_ended(record->term.outcome) &&
           record->term.nodes_up > 0 && record->age_ms < EXPIRY_MS;
}

bool client_is_live(struct client *client)
{
    if (client_has_place(client))
        return has_open_term(client) ? client->reader.record.age_ms < EXPIRY_MS ||
                                           (client->answered_at_ms != 0 &&
                                            clock_now_ms() < client->answered_at_ms + PATIENCE_MS)
                                     : is_being_handed_over(client);
    return client->dir == NULL || folder_lock_holder(client->dir, COORD_LOCK) != 0 ||
           folder_lock_holder(client->dir, RUN_LOCK) != 0 ||
           folder_lock_holder(client->dir, NODE_LOCK) != 0;
}

static bool find_contact(struct client *client, struct contact *contact)
{
    if (!client_has_place(client))
        return contact_read(options_dir(client->options), contact, &client->error);
    if (!has_open_term(client))
        return explain_no_job(client);
    contact->job_id = client->reader.record.term.job_id;
    return address_parse(client->reader.record.term.address, &contact->coord, &client->error);
}

/* A job that is just starting has no contact yet, or still its last run's. */
bool client_locate(struct client *client)
{
    const struct options *options = client->options;
    struct contact contact = {0};
    bool from_folder =
        (client->dir != NULL || options->dir != NULL) && find_contact(client, &contact);
    if (client->dir == NULL)
        contact.coord = options->coord;
    else if (!from_folder)
        return false;
    if (options->key != NULL)
        contact.key_file = path_format("%s", options->key);
    if (client->socket != NULL && contact.job_id == client->contact.job_id &&
        strcmp(address_format(&contact.coord).text, address_format(&client->contact.coord).text) ==
            0)
        return true;
    net_close(client->socket);
    client->socket = NULL;
    client->contact = contact;
    return key_load(contact.key_file.text[0] == '\0' ? NULL : contact.key_file.text, &client->key,
                    &client->error);
}

static void dial(struct client *client, const struct address *numeric)
{
    net_close(client->socket);
    client->dialled = *numeric;
    client->socket = net_dial(client->net, (struct dial_options){NET_CONTROL, numeric, random_id()},
                              &client->error);
}

/* libzmq never says why there is no answer. */
static void look_into_silence(struct client *client)
{
    struct meeting meeting;
    enum finding finding = probe_coord(client->net, &client->contact.coord, client->contact.job_id,
                                       &meeting, &client->error);
    client->refused = finding != FOUND && finding != FOUND_NOTHING;
    if (finding == FOUND) {
        error_set(&client->error,
                  "the coordinator is there, but no answer came; see `paceline doctor`");
        /* The name may have several addresses. */
        if (strcmp(meeting.coord.host, client->dialled.host) != 0)
            dial(client, &meeting.coord);
    }
    message_unref(meeting.cluster_info);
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
            message_unref(arrival.message);
        }
    } while (clock_now_ms() < deadline_ms);
    return NULL;
}

/* The folder's own key may be missing for a moment, while `run` makes a new one. */
static bool has_bad_key(const struct client *client)
{
    return client->options->key != NULL && client->contact.coord.port != 0 && !client->key.present;
}

struct message *client_ask(struct client *client, const struct message *request,
                           enum message_type answer)
{
    uint64_t began_ms = clock_now_ms();
    uint64_t probe_at_ms = began_ms + PROBE_AFTER_MS;
    struct message addressed = *request;
    struct address numeric;
    for (client->refused = false; !client->refused && clock_now_ms() < began_ms + PATIENCE_MS;) {
        if (!client_is_live(client) && !(client_has_place(client) && has_open_term(client) &&
                                         clock_now_ms() < began_ms + SHORT_PATIENCE_MS)) {
            explain_no_job(client);
            return NULL;
        }
        if (client_locate(client) && client->socket == NULL &&
            address_resolve(&client->contact.coord, &numeric, &client->error))
            dial(client, &numeric);
        if (client->socket == NULL) {
            client->refused = client->dir == NULL || has_bad_key(client);
            poll(NULL, 0, STARTING_PAUSE_MS);
            continue;
        }
        addressed.envelope.job_id = client->contact.job_id;
        net_send_message(client->socket, 0, &addressed);
        struct message *message = client_listen(client, answer, clock_now_ms() + REPEAT_MS);
        if (message != NULL) {
            client->answered_at_ms = clock_now_ms();
            return message;
        }
        if (clock_now_ms() >= probe_at_ms && client_is_live(client)) {
            probe_at_ms = clock_now_ms() + PATIENCE_MS;
            look_into_silence(client);
        }
    }
    /* The coordinator has not been asked, so it must not be called silent. */
    client->refused |= client->contact.key_file.text[0] != '\0' && !client->key.present;
    return NULL;
}

/* The stored status is from a moment at which there still were processes. */
static void mark_as_past(struct status *status, bool live)
{
    status->samples_per_second = status->steps_per_second = 0;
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
        node->heartbeat_seconds = NAN;
        if (node->state != NODE_LEFT)
            node->state = NODE_DOWN;
        EACH (worker, node, workers) {
            worker->pid = worker->slots = 0;
            worker->busy = worker->heartbeat_seconds = NAN;
            if (worker->state != WORKER_LEFT)
                worker->state = WORKER_DEAD;
        }
    }
}

struct message *client_status(struct client *client)
{
    struct message *message =
        client_ask(client, &(struct message){.type = MSG_ASK_STATUS}, MSG_STATUS);
    bool is_refused = message == NULL && client->refused && client_is_live(client);
    if (message != NULL || client->dir == NULL || (is_refused && !client_has_place(client)))
        return message;
    if (is_refused)
        log_warning("%s", client->error.text);
    bool live = client_is_live(client);
    struct error error;
    struct record record;
    message = xcalloc(1, sizeof *message);
    *message = (struct message){MSG_STATUS, .arena = or_abort(arena_new()), .references = 1};
    if (read_stored_record(client, &record, message->arena, &error)) {
        message->status = record.status;
        client->job_was_cut_short = !live && !job_has_ended(record.status.state);
        mark_as_past(&message->status, live);
    } else {
        if (!live)
            client->error = error;
        message_unref(message);
        message = NULL;
    }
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

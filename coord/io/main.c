#include "coord/io/main.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/net/contact.h"
#include "common/net/net.h"
#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/os/process.h"
#include "common/proto/relay.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/dashboard/web.h"
#include "coord/database/db_writer.h"
#include "coord/io/archiver.h"
#include "coord/io/claim.h"

/* At most this many messages are read before the clock and the database get their turn. */
enum { BURST = 256 };

enum { NAPS_PER_PAUSE = 6 };

/* The dashboard's status is at most this old. */
enum { SHOW_MS = 400 };

/* Callers of another version may keep retrying, so events about them are at least this far apart.
 */
enum { REFUSAL_PAUSE_MS = 5000 };

enum { MAX_WATCHERS = 16 };

/* The last coordinator's final events may have been lost after a client had seen them. That client
 * would skip new ones with the same ids. */
enum { SKIPPED_EVENT_IDS = 1000 };

/* A client's latest question about the status or the events. */
struct watcher {
    uint64_t client, asked_at_ms;
    bool of_events;
    uint64_t after;
};

struct driver {
    const struct coord_options *options;
    int signals;
    struct net *net;
    struct net_socket *socket;
    struct address address;
    uint64_t job_id;
    struct db_writer *db_writer;
    struct archiver archiver;
    struct database *reader;
    struct web *web; /* NULL without --http. */
    uint64_t show_at_ms;
    struct watcher watchers[MAX_WATCHERS];
    struct outbox outbox;
    struct coord *coord;
    uint64_t wake_at_ms;
    bool interrupted, database_failing, job_ended;
    uint64_t refused_at_ms;
    int parent;          /* -1 unless it runs under `join`, and has yet to be told to resign. */
    uint64_t next_event; /* 0 lets the database choose ids. */
    int exit_status;     /* -1 while it runs. */
};

static void to_database(struct driver *driver, const struct action *action)
{
    struct error error;
    struct message *message = or_abort(action_message(action, &error));
    if (message->type == MSG_STATE_CHANGE)
        message->state_change.time = clock_wall_seconds();
    if (message->type == MSG_EVENT) {
        message->event.time = clock_wall_seconds();
        message->event.id = driver->next_event == 0 ? 0 : driver->next_event++;
        if (!driver->options->supervised && message->event.kind != EVENT_PLAN)
            log_line(event_level(message->event.kind), "%s",
                     text_sanitized(message->event.text).text);
    }
    db_writer_add(driver->db_writer, message);
}

static void step(struct driver *driver, struct coord_event event)
{
    event.now_ms = clock_now_ms();
    driver->wake_at_ms = coord_step(driver->coord, &event);
    for (struct action *action; (action = outbox_take(&driver->outbox)) != NULL;
         action_free(action)) {
        if (action->kind == TO_DATABASE)
            to_database(driver, action);
        else if (action->kind == DO_EXIT)
            driver->exit_status = (int)action->target;
        else
            net_send(driver->socket, action);
        driver->job_ended |= action->kind == DO_EXIT;
    }
}

/* History is no part of any decision, so the state machine never sees these requests. */
static void send_events(struct driver *driver, uint64_t client, uint64_t after)
{
    struct arena *arena = or_abort(arena_new());
    struct message answer = {.type = MSG_EVENTS};
    struct error error;
    if (database_read_events(driver->reader, after, &answer.events, arena, &error))
        net_send_message(driver->socket, client, &answer);
    arena_free(arena);
}

static void send_history(struct driver *driver, uint64_t client)
{
    struct arena *arena = or_abort(arena_new());
    struct message answer = {.type = MSG_HISTORY};
    struct error error;
    if (database_read_history(driver->reader, WHOLE_HISTORY, &answer.history, arena, &error))
        net_send_message(driver->socket, client, &answer);
    arena_free(arena);
}

static void note_watcher(struct driver *driver, const struct message *message, uint64_t client)
{
    struct watcher *place = driver->watchers;
    bool of_events = message->type == MSG_ASK_EVENTS;
    for (struct watcher *other = place; other < driver->watchers + MAX_WATCHERS; other++)
        if (place->client != client &&
            (other->client == client || other->asked_at_ms < place->asked_at_ms))
            place = other;
    *place = (struct watcher){client, clock_now_ms(), of_events,
                              of_events ? message->ask_events.after : 0};
}

/* Clients that poll are answered once more at the end, or they would miss how the job ended. */
static void answer_watchers(struct driver *driver)
{
    struct arena *arena = or_abort(arena_new());
    struct message status = {MSG_STATUS, .status = coord_status(driver->coord, arena)};
    for (const struct watcher *watcher = driver->watchers;
         watcher < driver->watchers + MAX_WATCHERS; watcher++) {
        if (watcher->client == 0 || clock_now_ms() > watcher->asked_at_ms + SILENCE_MS)
            continue;
        if (watcher->of_events)
            send_events(driver, watcher->client, watcher->after);
        else
            net_send_message(driver->socket, watcher->client, &status);
    }
    arena_free(arena);
}

/* Any answer shows a caller of another version which one this is. The caller's message cannot be
 * decoded, so its name is unknown. */
static void refuse(struct driver *driver, const struct arrival *arrival)
{
    struct strbuf text;
    net_send_message(driver->socket, arrival->from, &(struct message){.type = MSG_PROBE});
    if (clock_now_ms() < driver->refused_at_ms + REFUSAL_PAUSE_MS)
        return;
    driver->refused_at_ms = clock_now_ms();
    strbuf_set(&text, "a caller from %s was refused: %s", arrival->host, arrival->error.text);
    step(driver, (struct coord_event){COORD_REFUSED, .text = text.text});
}

static void read_auth(struct driver *driver)
{
    net_serve_auth(driver->socket);
    for (uint64_t from; net_take_hangup(driver->socket, &from);)
        step(driver, (struct coord_event){COORD_HANGUP, .from = from});
}

static void take_message(struct driver *driver, struct message *message, uint64_t from)
{
    if (message->type == MSG_ASK_STATUS || message->type == MSG_ASK_EVENTS)
        note_watcher(driver, message, from);
    if (message->envelope.to != 0)
        net_send_message(driver->socket, relay_route(message), message);
    /* A caller for another job learns from the answer's job id that it is in the wrong place. */
    else if (message->envelope.job_id != 0 && message->envelope.job_id != driver->job_id &&
             message->type != MSG_HEARTBEAT && message->type != MSG_JOB)
        net_send_message(driver->socket, from,
                         &(struct message){MSG_PROBE, .envelope.job_id = driver->job_id});
    else if (message->type == MSG_ASK_EVENTS)
        send_events(driver, from, message->ask_events.after);
    else if (message->type == MSG_ASK_HISTORY)
        send_history(driver, from);
    else
        step(driver, (struct coord_event){COORD_MESSAGE, .message = message, .from = from});
}

static void read_socket(struct driver *driver)
{
    struct arrival arrival;
    int count = 0;
    for (; count < BURST && net_receive(driver->socket, &arrival); count++) {
        if (arrival.other_version)
            refuse(driver, &arrival);
        if (arrival.message != NULL)
            take_message(driver, arrival.message, arrival.from);
        message_unref(arrival.message);
    }
    /* Waking up for each heartbeat of a large job would cost more than reading it. */
    if (count < BURST && coord_pause_ms(driver->coord) >= NAPS_PER_PAUSE)
        poll(NULL, 0, (int)(coord_pause_ms(driver->coord) / NAPS_PER_PAUSE));
}

static void read_signals(struct driver *driver)
{
    for (int number; (number = signals_take(driver->signals)) != 0;) {
        /* A signal to the whole machine only has its node leave, which needs the coordinator. */
        if (driver->options->in_place != NULL)
            continue;
        /* As a container's first process, we inherit every orphan. */
        for (pid_t pid; number == SIGCHLD && (pid = waitpid(-1, NULL, WNOHANG)) > 0;)
            archiver_on_exit(&driver->archiver, pid);
        if (number == SIGCHLD)
            continue;
        if (number == SIGINT && driver->interrupted)
            driver->exit_status = EXIT_FAILED;
        driver->interrupted |= number == SIGINT;
        step(driver, (struct coord_event){.kind = COORD_STOP});
    }
}

static void watch_database(struct driver *driver)
{
    struct error problem;
    bool failing = db_writer_is_failing(driver->db_writer, &problem);
    if (failing != driver->database_failing)
        step(driver,
             (struct coord_event){COORD_DATABASE_PROBLEM, .text = failing ? problem.text : NULL});
    driver->database_failing = failing;
    if (db_writer_is_deposed(driver->db_writer) && driver->exit_status < 0) {
        log_warning("another node has taken over, so the coordinator here exits");
        driver->exit_status = EXIT_DEPOSED;
    }
}

static void show_status(struct driver *driver)
{
    struct error error;
    struct outbox outbox = {0};
    struct arena *arena = or_abort(arena_new());
    outbox_send(&outbox, TO_CLIENT, 0,
                &(struct message){MSG_STATUS, .status = coord_status(driver->coord, arena)});
    web_show(driver->web, or_abort(action_message(or_abort(outbox.actions), &error)));
    outbox_clear(&outbox);
    arena_free(arena);
    driver->show_at_ms = clock_now_ms() + SHOW_MS;
}

static struct address near_address(const struct driver *driver)
{
    /* A listener on every IPv6 address takes IPv4 too, and ::1 may be switched off. */
    return address_is_wildcard(&driver->address)
               ? (struct address){"127.0.0.1", driver->address.port}
               : driver->address;
}

static bool leave_contact(struct driver *driver, struct error *error)
{
    struct address near = near_address(driver);
    driver->job_id = coord_job_id(driver->coord);
    return contact_leave(driver->options->dir, &near, driver->job_id, driver->options->key_file,
                         error);
}

static void serve(struct driver *driver)
{
    while (driver->exit_status < 0) {
        if (!coord_has_dismissed_all(driver->coord))
            archiver_advance(&driver->archiver);
        zmq_pollitem_t items[] = {net_poll_item(driver->socket),
                                  {.fd = db_writer_fd(driver->db_writer), .events = ZMQ_POLLIN},
                                  {.fd = driver->signals, .events = ZMQ_POLLIN},
                                  net_auth_item(driver->socket),
                                  {.fd = driver->parent, .events = ZMQ_POLLIN}};
        net_poll(items, COUNT_OF(items), driver->wake_at_ms);
        if (items[0].revents != 0)
            read_socket(driver);
        if (items[0].revents != 0 || items[3].revents != 0)
            read_auth(driver);
        if (items[1].revents != 0 && db_writer_take_stored(driver->db_writer))
            step(driver, (struct coord_event){.kind = COORD_STORED});
        watch_database(driver);
        struct error error;
        if (coord_job_id(driver->coord) != driver->job_id && !leave_contact(driver, &error))
            log_error("%s", error.text);
        if (items[2].revents != 0)
            read_signals(driver);
        if (items[4].revents != 0) {
            driver->parent = -1;
            step(driver, (struct coord_event){.kind = COORD_RESIGN});
        }
        if (clock_now_ms() >= driver->wake_at_ms)
            step(driver, (struct coord_event){.kind = COORD_TIME});
        if (driver->web != NULL && clock_now_ms() >= driver->show_at_ms)
            show_status(driver);
    }
}

/* `paceline run` needs no archive, since the nodes' own copies are on this machine. */
static bool keeps_archive(const struct coord_options *options)
{
    return options->shared_dir == NULL && !options->job.one_machine;
}

static void configure_for_place(const struct coord_in_place *in_place, const struct claim *claim,
                                struct coord_config *config)
{
    const struct candidacy *candidacy = &in_place->candidacy;
    const struct record *record = config->record;
    config->new_cluster = claim->is_of_copy;
    config->term = candidacy->term;
    config->node = in_place->node;
    config->was_handed_over = candidacy->after.is_over;
    config->lost_node = candidacy->node_is_lost ? candidacy->after.node : NULL;
    config->silent_ms = candidacy->silent_ms;
    /* A replacement that comes after the end would wait for ever for the others. */
    if (record->status.state == JOB_FINISHED && record->spec.total_steps != 0 &&
        !record->spec.stream)
        config->job.min_nodes = 1;
}

/* The job id is stored before any node hears it. Takes what the claim holds. */
static bool open_job(struct driver *driver, struct claim *claim, struct error *error)
{
    const struct coord_options *options = driver->options;
    struct database *writer =
        claim->database != NULL ? claim->database : database_open(options->dir, true, error);
    struct arena *arena = or_abort(arena_new());
    struct message stored = {.type = MSG_RECORD};
    struct message *maps = NULL;
    struct history history;
    bool ok = writer != NULL && database_read_record(writer, &stored.record, arena, error) &&
              database_read_maps(writer, &maps, error) &&
              database_read_history(writer, ONLY_SERIES, &history, arena, error);
    if (ok && stored.record.job_id == 0) {
        stored.record.job_id = random_id();
        ok = database_write(writer, &stored, error);
    }
    ok = ok && (driver->reader = database_open_beside_writer(options->dir, error)) != NULL;
    if (ok) {
        ok = (driver->db_writer = db_writer_new(writer, claim->mirror, error)) != NULL;
        claim->mirror = NULL;
    } else {
        database_close(writer);
    }
    claim->database = NULL;
    struct coord_config config = {
        options->job,       &stored.record,      maps,        options->new_cluster,
        (uint32_t)getpid(), options->shared_dir, random_id(), &history};
    config.job.listens_on = driver->address.host;
    config.job.archive = keeps_archive(options);
    if (ok && options->in_place != NULL) {
        uint64_t last_event = database_last_event(driver->reader);
        bool may_have_lost = options->in_place->candidacy.after.id != 0 &&
                             !options->in_place->candidacy.after.is_over;
        driver->next_event = last_event + 1 + (may_have_lost ? SKIPPED_EVENT_IDS : 0);
        configure_for_place(options->in_place, claim, &config);
    }
    if (ok)
        driver->coord = coord_new(&config, &driver->outbox, clock_now_ms());
    messages_clear(&maps);
    arena_free(arena);
    return ok;
}

static bool publish_address(struct driver *driver, struct error *error)
{
    const struct coord_options *options = driver->options;
    struct address near = near_address(driver);
    if (!leave_contact(driver, error))
        return false;
    if (keeps_archive(options))
        archiver_open(&driver->archiver, options->dir, &near, options->key_file);
    if (options->supervised && driver->web != NULL) {
        struct address web = web_address(driver->web);
        dprintf(STDOUT_FILENO, DASHBOARD_ANNOUNCEMENT "%s\n", address_format(&web).text);
    }
    if (options->in_place != NULL) {
        log_info("%s coordinates the job, in term %" PRIu64 ", and listens on %s",
                 options->in_place->node, term_number(options->in_place->candidacy.term),
                 address_format(&driver->address).text);
        send(driver->parent, &(bool){true}, sizeof(bool), MSG_NOSIGNAL);
    } else if (options->supervised)
        dprintf(STDOUT_FILENO, "%s\n", address_format(&driver->address).text);
    else
        log_info("listening on %s", address_format(&driver->address).text);
    return true;
}

static bool open_web(struct driver *driver, struct error *error)
{
    const struct coord_options *options = driver->options;
    if (options->http.host[0] == '\0' ||
        (driver->web = web_open(&options->http, options->http_names, options->dir, error)) != NULL)
        return true;
    /* Somebody has taken the port during a restart, which is no reason to lose a running job. */
    bool restarted = options->in_place != NULL || (options->supervised && !options->new_cluster);
    if (restarted)
        log_warning("the job goes on, but: %s", error->text);
    return restarted;
}

/* Firewalls need known ports, and several `join` may share a machine. */
static bool listen_for_nodes(struct driver *driver, struct error *error)
{
    bool searches = driver->options->in_place != NULL && driver->address.port == 0 &&
                    !address_is_loopback(&driver->address);
    if (searches)
        driver->address.port = COORD_PORT;
    while ((driver->socket = net_listen(driver->net, NET_CONTROL, &driver->address, 0, error)) ==
               NULL &&
           searches && driver->address.port < LAST_NODE_PORT)
        driver->address.port++;
    return driver->socket != NULL;
}

/* Returns an exit status, or -1 if the coordinator can run. */
static int open_driver(struct driver *driver, struct error *error)
{
    const struct coord_options *options = driver->options;
    bool may_open = options->key->present || options->insecure;
    if (!address_resolve_own(&options->listen, may_open, &driver->address, error))
        return EXIT_USAGE;
    if (!address_is_loopback(&driver->address) && !may_open) {
        error_set(error,
                  "anyone who can reach %s could join or stop the job; give it a --key from "
                  "`paceline keygen`, or pass --insecure if you trust that network",
                  driver->address.host);
        return EXIT_USAGE;
    }
    if (!folder_lock(options->dir, COORD_LOCK, error) || !listen_for_nodes(driver, error))
        return EXIT_FAILED;
    struct claim claim = {0};
    int status =
        options->in_place == NULL ? -1 : claim_term(options, &driver->address, &claim, error);
    if (status < 0 && !(open_web(driver, error) && open_job(driver, &claim, error) &&
                        publish_address(driver, error)))
        status = EXIT_FAILED;
    mirror_free(claim.mirror);
    database_close(claim.database);
    return status;
}

int coord_main(const struct coord_options *options)
{
    struct error error;
    struct driver driver = {.options = options,
                            .signals = signals_open(),
                            .parent = options->in_place != NULL ? PARENT_FD : -1};
    driver.net = net_new(options->key);
    driver.exit_status = open_driver(&driver, &error);
    if (driver.exit_status < 0) {
        serve(&driver);
        answer_watchers(&driver);
        net_linger(driver.socket);
    } else if (driver.exit_status != EXIT_DEPOSED) {
        log_error("%s", error.text);
    } else if (error.text[0] != '\0') {
        log_warning("cannot take over: %s", error.text);
    }
    archiver_close(&driver.archiver, driver.job_ended);
    web_close(driver.web);
    database_close(driver.reader);
    if (driver.job_ended)
        db_writer_end_term(driver.db_writer, coord_outcome(driver.coord));
    /* The libraries of a write that hangs must not be torn down under it. */
    if (driver.db_writer != NULL && !db_writer_free(driver.db_writer) && options->in_place != NULL)
        _Exit(driver.exit_status);
    if (driver.coord != NULL)
        coord_free(driver.coord);
    outbox_clear(&driver.outbox);
    net_close(driver.socket);
    net_free(driver.net);
    return driver.exit_status;
}

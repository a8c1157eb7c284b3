#include "coord/server.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/contact.h"
#include "common/must.h"
#include "common/net.h"
#include "common/process.h"
#include "common/relay.h"
#include "common/text.h"
#include "coord/archiver.h"
#include "coord/scribe.h"
#include "dashboard/web.h"

/* Messages to read before the clock and the database get their turn. */
enum { BURST = 256 };

enum { NAPS_PER_PAUSE = 6 };

/* How old the status may be that the dashboard has. */
enum { SHOW_MS = 400 };

/* Between two events about callers of another version, which may try again and again. */
enum { REFUSAL_PAUSE_MS = 5000 };

enum { MAX_WATCHERS = 16 };

/* A client's latest question about the status or the events. */
struct watcher {
    uint64_t client, asked_at_ms;
    bool of_events;
    uint64_t after;
};

struct server {
    const struct server_options *options;
    int signals;
    struct net *net;
    struct net_socket *socket;
    struct address address;
    uint64_t epoch;
    struct scribe *scribe;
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
    int exit_status; /* -1 while it runs. */
};

static void to_database(struct server *server, const struct action *action)
{
    struct error error;
    struct message *message = must(action_message(action, &error));
    if (message->type == MSG_SHIFT)
        message->shift.time = clock_wall_seconds();
    if (message->type == MSG_EVENT) {
        message->event.time = clock_wall_seconds();
        if (!server->options->supervised && message->event.kind != EVENT_PLAN)
            say("%s", text_tamed(message->event.text).text);
    }
    scribe_add(server->scribe, message);
}

static void step(struct server *server, struct coord_event event)
{
    event.now_ms = clock_now_ms();
    server->wake_at_ms = coord_step(server->coord, &event);
    for (struct action *action; (action = outbox_take(&server->outbox)) != NULL;
         action_free(action)) {
        if (action->kind == TO_DATABASE)
            to_database(server, action);
        else if (action->kind == DO_EXIT)
            server->exit_status = (int)action->target;
        else
            net_send(server->socket, action);
        server->job_ended |= action->kind == DO_EXIT;
    }
}

/* History is no part of any decision, so the state machine never sees these requests. */
static void send_events(struct server *server, uint64_t client, uint64_t after)
{
    struct arena *arena = must(arena_new());
    struct message answer = {.type = MSG_EVENTS};
    struct error error;
    if (database_read_events(server->reader, after, &answer.events, arena, &error))
        net_send_message(server->socket, client, &answer);
    arena_free(arena);
}

static void send_history(struct server *server, uint64_t client)
{
    struct arena *arena = must(arena_new());
    struct message answer = {.type = MSG_HISTORY};
    struct error error;
    if (database_read_history(server->reader, WHOLE_HISTORY, &answer.history, arena, &error))
        net_send_message(server->socket, client, &answer);
    arena_free(arena);
}

static void note_watcher(struct server *server, const struct message *message, uint64_t client)
{
    struct watcher *place = server->watchers;
    bool of_events = message->type == MSG_ASK_EVENTS;
    for (struct watcher *other = place; other < server->watchers + MAX_WATCHERS; other++)
        if (place->client != client &&
            (other->client == client || other->asked_at_ms < place->asked_at_ms))
            place = other;
    *place = (struct watcher){client, clock_now_ms(), of_events,
                              of_events ? message->ask_events.after : 0};
}

/* Those who ask now and then would otherwise miss how the job has ended. */
static void answer_watchers(struct server *server)
{
    struct arena *arena = must(arena_new());
    struct message status = {MSG_STATUS, .status = coord_status(server->coord, arena)};
    for (const struct watcher *watcher = server->watchers;
         watcher < server->watchers + MAX_WATCHERS; watcher++) {
        if (watcher->client == 0 || clock_now_ms() > watcher->asked_at_ms + SILENCE_MS)
            continue;
        if (watcher->of_events)
            send_events(server, watcher->client, watcher->after);
        else
            net_send_message(server->socket, watcher->client, &status);
    }
    arena_free(arena);
}

/* Any answer shows the caller our version. Its own name cannot be read. */
static void refuse(struct server *server, const struct arrival *arrival)
{
    struct error text;
    net_send_message(server->socket, arrival->from, &(struct message){.type = MSG_PROBE});
    if (clock_now_ms() < server->refused_at_ms + REFUSAL_PAUSE_MS)
        return;
    server->refused_at_ms = clock_now_ms();
    error_set(&text, "a caller from %s was refused: %s", arrival->host, arrival->error.text);
    step(server, (struct coord_event){COORD_REFUSED, .text = text.text});
}

static void read_door(struct server *server)
{
    net_serve_door(server->socket);
    for (uint64_t from; net_take_hangup(server->socket, &from);)
        step(server, (struct coord_event){COORD_HANGUP, .from = from});
}

static void take_message(struct server *server, struct message *message, uint64_t from)
{
    if (message->type == MSG_ASK_STATUS || message->type == MSG_ASK_EVENTS)
        note_watcher(server, message, from);
    if (message->envelope.to != 0)
        net_send_message(server->socket, relay_route(message), message);
    /* A caller for another job learns from the answer's epoch that it is in the wrong place. */
    else if (message->envelope.epoch != 0 && message->envelope.epoch != server->epoch &&
             message->type != MSG_REPORT && message->type != MSG_JOB)
        net_send_message(server->socket, from,
                         &(struct message){MSG_PROBE, .envelope.epoch = server->epoch});
    else if (message->type == MSG_ASK_EVENTS)
        send_events(server, from, message->ask_events.after);
    else if (message->type == MSG_ASK_HISTORY)
        send_history(server, from);
    else
        step(server, (struct coord_event){COORD_MESSAGE, .message = message, .from = from});
}

static void read_socket(struct server *server)
{
    struct arrival arrival;
    int count = 0;
    for (; count < BURST && net_receive(server->socket, &arrival); count++) {
        if (arrival.other_version)
            refuse(server, &arrival);
        if (arrival.message != NULL)
            take_message(server, arrival.message, arrival.from);
        message_unref(arrival.message);
    }
    /* Waking up for each heartbeat of a large job would cost more than reading it. */
    if (count < BURST && coord_pause_ms(server->coord) >= NAPS_PER_PAUSE)
        poll(NULL, 0, (int)(coord_pause_ms(server->coord) / NAPS_PER_PAUSE));
}

static void read_signals(struct server *server)
{
    for (int number; (number = signals_take(server->signals)) != 0;) {
        /* As a container's first process, we inherit every orphan. */
        for (pid_t pid; number == SIGCHLD && (pid = waitpid(-1, NULL, WNOHANG)) > 0;)
            archiver_on_exit(&server->archiver, pid);
        if (number == SIGCHLD)
            continue;
        if (number == SIGINT && server->interrupted)
            server->exit_status = EXIT_FAILED;
        server->interrupted |= number == SIGINT;
        step(server, (struct coord_event){.kind = COORD_STOP});
    }
}

static void watch_database(struct server *server)
{
    struct error problem;
    bool failing = scribe_is_failing(server->scribe, &problem);
    if (failing != server->database_failing)
        step(server,
             (struct coord_event){COORD_DATABASE_PROBLEM, .text = failing ? problem.text : NULL});
    server->database_failing = failing;
}

static void show_status(struct server *server)
{
    struct error error;
    struct outbox outbox = {0};
    struct arena *arena = must(arena_new());
    outbox_send(&outbox, TO_CLIENT, 0,
                &(struct message){MSG_STATUS, .status = coord_status(server->coord, arena)});
    web_show(server->web, must(action_message(must(outbox.actions), &error)));
    outbox_clear(&outbox);
    arena_free(arena);
    server->show_at_ms = clock_now_ms() + SHOW_MS;
}

static struct address near_address(const struct server *server)
{
    /* A listener on every IPv6 address takes IPv4 too, and ::1 may be switched off. */
    return address_is_wildcard(&server->address)
               ? (struct address){"127.0.0.1", server->address.port}
               : server->address;
}

static bool leave_contact(struct server *server, struct error *error)
{
    struct address near = near_address(server);
    server->epoch = coord_epoch(server->coord);
    return contact_leave(server->options->dir, &near, server->epoch, server->options->key_file,
                         error);
}

static void serve(struct server *server)
{
    while (server->exit_status < 0) {
        if (!coord_has_dismissed_all(server->coord))
            archiver_advance(&server->archiver);
        zmq_pollitem_t items[] = {net_poll_item(server->socket),
                                  {.fd = scribe_fd(server->scribe), .events = ZMQ_POLLIN},
                                  {.fd = server->signals, .events = ZMQ_POLLIN},
                                  net_door_item(server->socket)};
        net_poll(items, COUNT_OF(items), server->wake_at_ms);
        if (items[0].revents != 0)
            read_socket(server);
        if (items[0].revents != 0 || items[3].revents != 0)
            read_door(server);
        if (items[1].revents != 0 && scribe_take_stored(server->scribe))
            step(server, (struct coord_event){.kind = COORD_STORED});
        watch_database(server);
        struct error error;
        if (coord_epoch(server->coord) != server->epoch && !leave_contact(server, &error))
            say("%s", error.text);
        if (items[2].revents != 0)
            read_signals(server);
        if (clock_now_ms() >= server->wake_at_ms)
            step(server, (struct coord_event){.kind = COORD_TIME});
        if (server->web != NULL && clock_now_ms() >= server->show_at_ms)
            show_status(server);
    }
}

/* Under `paceline run` the nodes' own copies are on this machine. */
static bool keeps_archive(const struct server_options *options)
{
    return options->volume == NULL && !options->job.one_machine;
}

/* The epoch is stored before any node hears it. */
static bool open_job(struct server *server, struct error *error)
{
    const struct server_options *options = server->options;
    struct database *writer = database_open(options->dir, true, error);
    struct arena *arena = must(arena_new());
    struct message stored = {.type = MSG_RECORD};
    struct message *maps = NULL;
    struct history history;
    bool ok = writer != NULL && database_read_record(writer, &stored.record, arena, error) &&
              database_read_maps(writer, &maps, error) &&
              database_read_history(writer, ONLY_CURVES, &history, arena, error);
    if (ok && stored.record.epoch == 0) {
        stored.record.epoch = random_id();
        ok = database_write(writer, &stored, error);
    }
    ok = ok && (server->reader = database_open_beside_writer(options->dir, error)) != NULL;
    if (ok)
        ok = (server->scribe = scribe_new(writer, error)) != NULL;
    else
        database_close(writer);
    struct job_options job = options->job;
    job.listens_on = server->address.host;
    job.archive = keeps_archive(options);

    if (ok)
        server->coord = coord_new(&(struct coord_config){job, &stored.record, maps,
                                                         options->new_cluster, (uint32_t)getpid(),
                                                         options->volume, random_id(), &history},
                                  &server->outbox, clock_now_ms());
    messages_clear(&maps);
    arena_free(arena);
    return ok;
}

static bool publish_address(struct server *server, struct error *error)
{
    const struct server_options *options = server->options;
    struct address near = near_address(server);
    if (!leave_contact(server, error))
        return false;
    if (keeps_archive(options))
        archiver_open(&server->archiver, options->dir, &near, options->key_file);
    if (options->supervised && server->web != NULL) {
        struct address web = web_address(server->web);
        dprintf(STDOUT_FILENO, DASHBOARD_ANNOUNCEMENT "%s\n", address_format(&web).text);
    }
    if (options->supervised)
        dprintf(STDOUT_FILENO, "%s\n", address_format(&server->address).text);
    else
        say("listening on %s", address_format(&server->address).text);
    return true;
}

static bool open_web(struct server *server, struct error *error)
{
    const struct server_options *options = server->options;
    if (options->http.host[0] == '\0' ||
        (server->web = web_open(&options->http, options->http_names, options->dir, error)) != NULL)
        return true;
    /* Somebody has taken the port during a restart, which is no reason to lose a running job. */
    bool restarted = options->supervised && !options->new_cluster;
    if (restarted)
        say("the job goes on, but: %s", error->text);
    return restarted;
}

/* Returns an exit status, or -1. */
static int open_server(struct server *server, struct error *error)
{
    const struct server_options *options = server->options;
    bool may_open = options->key->present || options->insecure;
    if (!address_resolve_own(&options->listen, may_open, &server->address, error))
        return EXIT_USAGE;
    if (!address_is_loopback(&server->address) && !may_open) {
        error_set(error,
                  "anyone who can reach %s could join or stop the job; give it a --key from "
                  "`paceline keygen`, or pass --insecure if you trust that network",
                  server->address.host);
        return EXIT_USAGE;
    }
    bool ok = folder_lock(options->dir, COORD_LOCK, error) &&
              (server->socket = net_listen(server->net, NET_CONTROL, &server->address, 0, error)) !=
                  NULL &&
              open_web(server, error) && open_job(server, error) && publish_address(server, error);
    return ok ? -1 : EXIT_FAILED;
}

int server_main(const struct server_options *options)
{
    struct error error;
    struct server server = {.options = options, .signals = signals_open()};
    server.net = net_new(options->key);
    server.exit_status = open_server(&server, &error);
    if (server.exit_status < 0) {
        serve(&server);
        answer_watchers(&server);
        net_linger(server.socket);
    } else {
        say("%s", error.text);
    }
    archiver_close(&server.archiver, server.job_ended);
    web_close(server.web);
    database_close(server.reader);
    if (server.scribe != NULL)
        scribe_free(server.scribe);
    if (server.coord != NULL)
        coord_free(server.coord);
    outbox_clear(&server.outbox);
    net_close(server.socket);
    net_free(server.net);
    return server.exit_status;
}

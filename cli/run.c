/* `paceline run`: a whole cluster on this machine, and a view of it. */
#include <signal.h>
#include <unistd.h>

#include "cli/access.h"
#include "cli/chaos.h"
#include "cli/cluster.h"
#include "cli/commands.h"
#include "common/net/net.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/xalloc.h"
#include "coord/database/database.h"

enum {
    LOOK_MS = 200,
    /* For nodes to finish pruning and exit, after the coordinator has. */
    FAREWELL_MS = 15000,
};

struct run {
    const char *dir;
    int signals;
    struct display display;
    struct cluster cluster;
    struct chaos chaos;
    struct key key;
    struct path key_file;
    struct net *net;
    struct net_socket *socket;
    struct database *database;
    pid_t database_owner;
    uint64_t last_event;
    bool interrupted, abandoned;
};

/* A worker's own words come before what Paceline makes of them. */
static void show_events(struct run *run)
{
    struct error error;
    /* A coordinator that restarts without its database makes a new one. */
    if (run->database != NULL && run->cluster.coord.pid != run->database_owner &&
        database_has_moved(run->database)) {
        database_close(run->database);
        run->database = NULL;
        run->last_event = 0;
    }
    run->database_owner = run->cluster.coord.pid;
    if (run->database == NULL && run->cluster.address.port != 0)
        run->database = database_open(run->dir, false, &error);
    for (bool more = run->database != NULL; more;) {
        struct arena *arena = or_abort(arena_new());
        struct events page = {0};
        database_read_events(run->database, run->last_event, &page, arena, &error);
        cluster_read(&run->cluster);
        EACH (event, &page, events) {
            display_event(&run->display, event);
            run->last_event = event->id;
            run->cluster.job_failed |= event->kind == EVENT_JOB_FAILED;
        }
        run->cluster.job_ended = run->display.ended;
        more = page.events_count == EVENTS_PER_PAGE;
        arena_free(arena);
    }
}

static void ask_status(struct run *run)
{
    struct error error;
    if (run->socket == NULL && run->cluster.address.port != 0)
        run->socket = net_dial(
            run->net, (struct dial_options){NET_CONTROL, &run->cluster.address, random_id()},
            &error);
    if (run->socket != NULL)
        net_send_message(run->socket, 0, &(struct message){.type = MSG_ASK_STATUS});
}

static void read_status(struct run *run)
{
    struct arrival arrival;
    while (run->socket != NULL && net_receive(run->socket, &arrival)) {
        if (arrival.message != NULL && arrival.message->type == MSG_STATUS)
            display_status(&run->display, arrival.message, clock_now_ms());
        else
            message_unref(arrival.message);
    }
}

static void read_signals(struct run *run)
{
    for (int number; (number = signals_take(run->signals)) != 0;) {
        show_events(run);
        if (number == SIGCHLD) {
            cluster_reap(&run->cluster);
        } else if (number == SIGINT && run->interrupted) {
            display_say(&run->display, LEVEL_INFO, "interrupted again: ending everything now");
            run->abandoned = true;
        } else {
            if (number == SIGINT)
                display_say(&run->display, LEVEL_INFO,
                            "interrupted; a second Ctrl-C quits at once, without saving");
            run->interrupted |= number == SIGINT;
            chaos_end(&run->chaos);
            cluster_stop(&run->cluster);
        }
    }
}

static void wait_for_news(struct run *run, uint64_t deadline_ms)
{
    const struct cluster *cluster = &run->cluster;
    struct output_queue *output_queue = &run->display.output_queue;
    short wanted = output_queue_is_full(output_queue) ? 0 : ZMQ_POLLIN;
    zmq_pollitem_t items[6] = {
        {.fd = run->signals, .events = ZMQ_POLLIN},
        {.fd = cluster->out.fd, .events = wanted},
        {.fd = cluster->err.fd, .events = wanted},
        {.fd = cluster->announcements.fd, .events = ZMQ_POLLIN},
        {.fd = output_queue_blocked_on(output_queue), .events = ZMQ_POLLOUT}};
    size_t count = 5;
    if (run->socket != NULL)
        items[count++] = net_poll_item(run->socket);
    net_poll(items, count, deadline_ms);
    output_queue_flush(output_queue);
    cluster_read(&run->cluster);
    read_signals(run);
    read_status(run);
}

/* Like any program, `run` waits for its reader before it exits, unless it is told not to. */
static void finish_output(struct run *run)
{
    struct output_queue *output_queue = &run->display.output_queue;
    while (output_queue_blocked_on(output_queue) >= 0 && !run->abandoned) {
        zmq_pollitem_t items[] = {
            {.fd = run->signals, .events = ZMQ_POLLIN},
            {.fd = output_queue_blocked_on(output_queue), .events = ZMQ_POLLOUT}};
        net_poll(items, COUNT_OF(items), NEVER);
        output_queue_flush(output_queue);
        for (int number; (number = signals_take(run->signals)) != 0;)
            run->abandoned |= number != SIGCHLD;
    }
    output_queue_clear(output_queue);
}

static int watch(struct run *run)
{
    uint64_t look_at = 0;
    while (run->cluster.exit_status < 0 && !run->abandoned) {
        if (clock_now_ms() >= look_at) {
            show_events(run);
            ask_status(run);
            look_at = clock_now_ms() + LOOK_MS;
        }
        uint64_t chaos_at = chaos_advance(&run->chaos, &run->display);
        display_refresh(&run->display);
        wait_for_news(run, min_u64(look_at, chaos_at));
    }
    chaos_end(&run->chaos);
    /* A node that the coordinator did not dismiss is frozen, or still waiting for it. On a second
     * signal it does not try to hand its work on. */
    cluster_signal_nodes(&run->cluster, run->cluster.job_ended ? SIGTERM : SIGKILL);
    cluster_signal_nodes(&run->cluster, SIGINT);
    cluster_signal_nodes(&run->cluster, SIGCONT);
    uint64_t deadline = clock_now_ms() + FAREWELL_MS;
    while (cluster_has_nodes(&run->cluster) && !run->abandoned && clock_now_ms() < deadline)
        wait_for_news(run, deadline);
    show_events(run);
    return run->abandoned ? EXIT_FAILED : run->cluster.exit_status;
}

static bool claim_folder(struct run *run, const struct options *options, struct error *error)
{
    if (!access_make_folder(run->dir, error) || !folder_lock(run->dir, RUN_LOCK, error) ||
        !access_take_key(options, &run->key_file, &run->key, error))
        return false;
    /* Events of earlier runs are not news. */
    struct database *database = database_open(run->dir, false, error);
    if (database != NULL)
        run->last_event = database_last_event(database);
    database_close(database);
    return true;
}

int run_cluster(const struct options *options, const struct gpus *gpus)
{
    struct error error;
    struct run run = {.dir = options_dir(options),
                      .signals = signals_open(),
                      .chaos.interval_ms = options->chaos_ms};
    if (!claim_folder(&run, options, &error)) {
        log_error("%s", error.text);
        return EXIT_FAILED;
    }
    int status = EXIT_FAILED;
    display_open(&run.display);
    run.net = net_new(&run.key);
    struct options keyed = *options;
    keyed.key = run.key_file.text;
    if (cluster_open(&run.cluster, &keyed, gpus, &run.display, &error))
        status = watch(&run);
    else
        log_error("%s", error.text);
    cluster_close(&run.cluster);
    display_close(&run.display);
    finish_output(&run);
    database_close(run.database);
    net_close(run.socket);
    net_free(run.net);
    return status;
}

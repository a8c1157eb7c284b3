/* The main loop of `paceline join`. It drives the election, reads the place on a thread, and
 * supervises the node and the coordinator. */
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "broker/io/main.h"
#include "cli/join.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/os/thread.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/database/mirror.h"
#include "coord/io/main.h"

enum {
    /* For the node, after its own errors. Kills from outside are not counted. */
    MAX_FAILURES = 3,
    LAST_READ_MS = 500,
    LAST_WRITE_MS = 1000,
};

struct child {
    pid_t pid; /* 0 unless it runs. */
    int socket;
};

struct reading {
    struct place *place;
    pthread_t thread;
    int done_fd;
    bool is_under_way, ok;
    struct place_record found;
    struct error error;
};

struct driver {
    struct joiner *joiner;
    struct election election;
    uint64_t wake_at_ms;
    struct reading reading;
    struct place_record record; /* As last read. */
    struct error said;          /* The last reason for waiting that was logged. */
    struct child node, coord;
    struct node_order order; /* The last for the node. Its term has no id before the first. */
    uint64_t job_id;         /* The first that was read, which names the node's folder. */
    uint64_t compared_term;
    unsigned node_failures;
    bool is_leaving, is_interrupted;
    bool node_is_done;
    uint64_t end_coord_at_ms;
    int exit_status;
};

static void step(struct driver *driver, struct election_event event);

/* Only the first failure counts, since the later ones follow from it. */
static void set_status(struct driver *driver, int status)
{
    if (driver->exit_status == 0)
        driver->exit_status = status;
}

static bool start_child(const struct driver *driver, struct child *child, const char *role,
                        const char *dir)
{
    struct strings arguments = {0};
    strings_add(&arguments, "join");
    strings_add(&arguments, "--role=%s", role);
    strings_add(&arguments, "--own-name=%s", driver->joiner->name);
    strings_add(&arguments, "--own-dir=%s", dir);
    strings_add_all(&arguments, driver->joiner->options->words.items);
    child->socket = spawn_with_socket((struct spawn){&arguments, .dies_with_parent = true},
                                      SOCK_SEQPACKET, &child->pid);
    strings_clear(&arguments);
    if (child->socket >= 0)
        return true;
    child->pid = 0;
    log_error("cannot start a process; raise the limits on processes and open files");
    return false;
}

static void signal_child(const struct child *child, int number)
{
    if (child->pid > 0)
        kill(child->pid, number);
}

static void tell_node(const struct driver *driver)
{
    send(driver->node.socket, &driver->order, sizeof driver->order, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* The coordinator gets a moment more than the node, for its last write. */
static void begin_grace(struct driver *driver)
{
    uint64_t end_ms = clock_now_ms() + driver->joiner->options->grace_ms + LAST_WRITE_MS;
    driver->end_coord_at_ms = min_u64(driver->end_coord_at_ms, end_ms);
}

/* The coordinator stays until the other nodes can do without it. */
static void retire(struct driver *driver)
{
    if (driver->node_is_done)
        return;
    driver->node_is_done = true;
    begin_grace(driver);
    if (driver->coord.pid > 0)
        shutdown(driver->coord.socket, SHUT_WR);
    step(driver, (struct election_event){.kind = ELECTION_RETIRE});
}

static void leave(struct driver *driver)
{
    driver->is_leaving = true;
    begin_grace(driver);
    signal_child(&driver->node, SIGTERM);
    if (driver->node.pid == 0)
        retire(driver);
}

static void give_up(struct driver *driver, int status)
{
    set_status(driver, status);
    leave(driver);
}

/* Shares of another job that the scratch folder still has must not pass for this one's. */
static void start_node(struct driver *driver)
{
    struct path dir =
        path_format("%s/" NODES_FOLDER "/job-%016" PRIx64, driver->joiner->dir, driver->job_id);
    if (start_child(driver, &driver->node, ROLE_NODE, dir.text))
        tell_node(driver);
    else
        give_up(driver, EXIT_FAILED);
}

/* Behind a NAT, the published address of this machine's own coordinator may not work here. */
static void follow(struct driver *driver)
{
    struct joiner *joiner = driver->joiner;
    struct node_order *order = &driver->order;
    struct address coord;
    struct address local;
    struct error error;
    if (!address_parse(driver->election.term.address, &coord, &error))
        return;
    bool is_own = driver->election.term.id == driver->election.own_term;
    if (is_own)
        memcpy(coord.host, joiner->own.host, sizeof coord.host);
    else if (!joiner->own_is_given && driver->election.contact_at_ms == 0 &&
             address_is_numeric(&coord) && !address_is_loopback(&coord) &&
             address_towards(&coord, &local, &error))
        joiner->own = local;
    *order = (struct node_order){driver->election.term, coord, driver->election.is_alive};
    driver->job_id = driver->job_id != 0 ? driver->job_id : order->term.job_id;
    if (driver->node.pid > 0)
        tell_node(driver);
    else if (!driver->node_is_done)
        start_node(driver);
}

static void start_coord(struct driver *driver, const struct candidacy *candidacy)
{
    struct coord_start start = {*candidacy, driver->joiner->own};
    struct path dir = path_format("%s/" ROLE_COORD, driver->joiner->dir);
    if (start_child(driver, &driver->coord, ROLE_COORD, dir.text))
        send(driver->coord.socket, &start, sizeof start, MSG_NOSIGNAL);
    else
        step(driver, (struct election_event){ELECTION_COORD_EXITED, .has_failed = true});
}

/* A node that knows of the end may still be running the program's last lines. */
static void on_job_over(struct driver *driver)
{
    enum job_state outcome = driver->election.term.outcome;
    if (driver->node_is_done || (driver->node.pid > 0 && driver->election.contact.job_has_ended))
        return;
    log_line(outcome == JOB_FAILED ? LEVEL_ERROR : LEVEL_INFO,
             "%s: the job has %s without this node; see `paceline events --dir %s`",
             driver->joiner->name, job_state_names[outcome], place_path(driver->joiner->place));
    set_status(driver, outcome == JOB_FAILED ? EXIT_FAILED : 0);
    signal_child(&driver->node, SIGKILL);
    retire(driver);
}

static void *run_reading(void *argument)
{
    struct reading *reading = argument;
    reading->ok = place_read_record(reading->place, &reading->found, &reading->error);
    eventfd_write(reading->done_fd, 1);
    return NULL;
}

static void step(struct driver *driver, struct election_event event)
{
    struct reading *reading = &driver->reading;
    event.now_ms = clock_now_ms();
    struct election_actions actions = election_step(&driver->election, &event);
    driver->wake_at_ms = actions.wake_at_ms;
    if (actions.read) {
        reading->is_under_way = thread_start(&reading->thread, run_reading, reading);
        if (!reading->is_under_way)
            step(driver, (struct election_event){.kind = ELECTION_READ_FAILED});
    }
    if (actions.end_coord)
        signal_child(&driver->coord, SIGKILL);
    if (actions.follow)
        follow(driver);
    if (actions.start_coord)
        start_coord(driver, &actions.candidacy);
    if (actions.job_is_over)
        on_job_over(driver);
}

static void say_once(struct driver *driver, enum log_level level, const struct error *reason)
{
    if (strcmp(reason->text, driver->said.text) != 0)
        log_line(level, "%s: %s", driver->joiner->name, text_sanitized(reason->text).text);
    driver->said = *reason;
}

static bool has_other_flags(const struct driver *driver)
{
    return driver->record.json != NULL &&
           strcmp(mirror_options(&driver->record), driver->joiner->job_flags) != 0;
}

/* The node says why it cannot reach an address. This says what the record shows. */
static void explain_live_coord(struct driver *driver, uint64_t waited_ms)
{
    const struct term *term = &driver->election.term;
    bool may_be_copying = driver->joiner->options->init_from != NULL && term->nodes_up == 0;
    bool is_local = address_is_loopback(&driver->order.coord) && !may_be_copying;
    struct error reason;
    error_set(&reason, "the coordinator on %s is alive, but does not answer at %s; %s", term->node,
              term->address,
              may_be_copying ? "it may still be copying the checkpoint for --init-from"
              : is_local || !driver->joiner->is_on_network
                  ? "for a job on several machines, give each one --key from `paceline keygen`"
                  : "check the firewall, and that machine's --listen or --advertise");
    /* Another machine's loopback will never be in reach. */
    if (is_local && waited_ms > EXPIRY_MS + RENEW_MS && driver->record.age_ms < RENEW_MS) {
        log_error("%s: %s", driver->joiner->name, text_sanitized(reason.text).text);
        give_up(driver, EXIT_FAILED);
    } else if (waited_ms > SILENCE_MS) {
        say_once(driver, LEVEL_WARNING, &reason);
    }
}

static void explain_wait(struct driver *driver, bool is_copy)
{
    const struct election *election = &driver->election;
    uint64_t waited_ms = election->now_ms - election->term_seen_ms;
    struct error reason;
    if (election->contact_at_ms != 0 || election->has_coord || election->term.id == 0)
        return;
    if (is_copy && election->is_alive) {
        log_error("%s: the job runs with another path for this place; give every machine the same",
                  driver->joiner->name);
        give_up(driver, EXIT_USAGE);
    } else if (election->is_alive && !election->term.is_over) {
        explain_live_coord(driver, waited_ms);
    } else if (!is_copy && has_other_flags(driver) && waited_ms > LEAST_PATIENCE_MS) {
        error_set(&reason,
                  "the job has had other options, so this node gives the job's own nodes a "
                  "minute to take over; they were %s",
                  mirror_options(&driver->record));
        say_once(driver, LEVEL_INFO, &reason);
    } else if (!election->term.is_over && waited_ms > LEAST_PATIENCE_MS) {
        error_set(&reason,
                  "the last coordinator has not said that it exits, so this node takes "
                  "over only if the record stays the same for %d seconds",
                  EXPIRY_MS / 1000);
        say_once(driver, LEVEL_INFO, &reason);
    }
}

/* The address in a copied record is that of the original job, which may be running. */
static void finish_reading(struct driver *driver)
{
    struct reading *reading = &driver->reading;
    eventfd_t count;
    eventfd_read(reading->done_fd, &count);
    thread_join(reading->thread, NEVER);
    reading->is_under_way = false;
    if (!reading->ok) {
        say_once(driver, driver->election.has_read ? LEVEL_WARNING : LEVEL_ERROR, &reading->error);
        if (!driver->election.has_read)
            give_up(driver, EXIT_FAILED);
        step(driver, (struct election_event){.kind = ELECTION_READ_FAILED});
        return;
    }
    json_decref(driver->record.json);
    driver->record = reading->found;
    struct election_event event = {ELECTION_READ, .found = driver->record.term,
                                   .age_ms = driver->record.age_ms};
    bool is_copy = mirror_is_copy(driver->joiner->place, &driver->record);
    if (is_copy)
        event.found.address[0] = '\0';
    event.is_unlike = !is_copy && has_other_flags(driver);
    step(driver, event);
    if (!driver->is_leaving)
        explain_wait(driver, is_copy);
}

/* A takeover would change the job without a word. */
static void compare_job_flags(struct driver *driver, const struct coord_contact *contact)
{
    const char *theirs = mirror_options(&driver->record);
    if (!contact->has_heard || contact->term != driver->record.term.id ||
        contact->term == driver->compared_term)
        return;
    driver->compared_term = contact->term;
    if (!has_other_flags(driver))
        return;
    log_error("%s: every machine must give the job the same options, since any may become its "
              "coordinator. This one has\n  %s\nbut the running job has\n  %s",
              driver->joiner->name, driver->joiner->job_flags, text_sanitized(theirs).text);
    step(driver, (struct election_event){.kind = ELECTION_RETIRE});
    give_up(driver, EXIT_USAGE);
}

static bool receive(struct child *child, void *message, size_t size)
{
    ssize_t got = recv(child->socket, message, size, MSG_DONTWAIT);
    if (got == 0) {
        close(child->socket);
        child->socket = -1;
    }
    return got == (ssize_t)size;
}

static void read_children(struct driver *driver)
{
    struct coord_contact contact;
    bool has_won;
    while (receive(&driver->node, &contact, sizeof contact)) {
        step(driver, (struct election_event){ELECTION_CONTACT, .contact = contact});
        compare_job_flags(driver, &contact);
    }
    if (receive(&driver->coord, &has_won, sizeof has_won))
        step(driver, (struct election_event){.kind = ELECTION_WON});
}

static bool has_exited(struct child *child, pid_t pid)
{
    if (child->pid != pid)
        return false;
    close(child->socket);
    *child = (struct child){0, -1};
    return true;
}

static void on_node_exit(struct driver *driver, int status)
{
    if (driver->node_is_done)
        return;
    driver->node_failures += exit_is_own_error(status);
    bool restarts =
        !WIFEXITED(status) && !driver->is_leaving && driver->node_failures <= MAX_FAILURES;
    if (!WIFEXITED(status))
        log_warning("%s %s; %s", driver->joiner->name, exit_describe(status).text,
                    restarts ? "restarting it" : "giving up");
    if (restarts) {
        start_node(driver);
        return;
    }
    set_status(driver, WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILED);
    retire(driver);
}

/* One that cannot even start ends a `join` that has no part in the job yet. */
static void on_coord_exit(struct driver *driver, int status)
{
    bool is_deposed = WIFEXITED(status) && WEXITSTATUS(status) == EXIT_DEPOSED;
    bool has_failed = !is_deposed && exit_is_own_error(status);
    if (has_failed && !WIFEXITED(status))
        log_warning("the coordinator %s", exit_describe(status).text);
    if (has_failed && WIFEXITED(status) &&
        (driver->election.contact_at_ms == 0 || driver->node_is_done ||
         driver->election.contact.job_has_ended))
        give_up(driver, WEXITSTATUS(status));
    step(driver, (struct election_event){ELECTION_COORD_EXITED, .has_failed = has_failed});
}

static void on_signal(struct driver *driver, int number)
{
    int status;
    if (number == SIGCHLD) {
        read_children(driver);
        /* As a container's first process, we inherit every orphan. */
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
            if (has_exited(&driver->node, pid))
                on_node_exit(driver, status);
            else if (has_exited(&driver->coord, pid))
                on_coord_exit(driver, status);
        }
    } else if (number == SIGINT && driver->is_interrupted) {
        log_info("interrupted again: ending everything now");
        set_status(driver, EXIT_FAILED);
        signal_child(&driver->node, SIGKILL);
        signal_child(&driver->coord, SIGKILL);
        retire(driver);
    } else {
        driver->is_interrupted |= number == SIGINT;
        leave(driver);
    }
}

static void serve(struct driver *driver, int signals)
{
    step(driver, (struct election_event){.kind = ELECTION_TIME});
    while (!driver->node_is_done || driver->node.pid > 0 || driver->coord.pid > 0) {
        struct pollfd items[] = {{signals, POLLIN, 0},
                                 {driver->reading.done_fd, POLLIN, 0},
                                 {driver->node.socket, POLLIN, 0},
                                 {driver->coord.socket, POLLIN, 0}};
        poll(items, COUNT_OF(items), clock_timeout(driver->wake_at_ms));
        read_children(driver);
        if (items[1].revents != 0)
            finish_reading(driver);
        for (int number; (number = signals_take(signals)) != 0;)
            on_signal(driver, number);
        if (clock_now_ms() >= driver->wake_at_ms)
            step(driver, (struct election_event){.kind = ELECTION_TIME});
        if (driver->coord.pid > 0 && clock_now_ms() >= driver->end_coord_at_ms) {
            log_warning("%s: the coordinator has not ended its term in time, and is ended",
                        driver->joiner->name);
            signal_child(&driver->coord, SIGKILL);
            driver->end_coord_at_ms = NEVER;
        }
    }
}

int join_drive(struct joiner *joiner, int signals)
{
    struct driver driver = {joiner,
                            {.random = random_id()},
                            .reading = {joiner->place, .done_fd = eventfd(0, EFD_CLOEXEC)},
                            .node.socket = -1,
                            .coord.socket = -1,
                            .end_coord_at_ms = NEVER};
    serve(&driver, signals);
    /* The libraries of a read that hangs must not be torn down under it. */
    if (driver.reading.is_under_way && !thread_join(driver.reading.thread, LAST_READ_MS))
        _Exit(driver.exit_status);
    if (driver.reading.is_under_way)
        json_decref(driver.reading.found.json);
    json_decref(driver.record.json);
    return driver.exit_status;
}

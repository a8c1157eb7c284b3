#include "broker/io/children.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <utlist.h>

#include "broker/io/environment.h"
#include "broker/io/services.h"
#include "broker/io/subreaper.h"
#include "broker/io/worker_listener.h"
#include "common/os/channel.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum {
    SERVICE_EXIT_MS = 10000,
    SUBREAPER_EXIT_MS = 12000,
    /* This is more than a socket holds. The limit is needed since a worker's child could write for
     * ever. */
    LAST_READS = 256,
};

struct child {
    pid_t subreaper;
    int fd; /* The socket to the subreaper, or -1. */
    int start_error;
    uint64_t token;
    struct channel *channels[CHANNEL_ROLES];
    bool broken[CHANNEL_ROLES];
    char *breakage; /* Why we have cut this worker off, or NULL. */
};

struct children {
    const struct node_options *options;
    struct event_sink sink;
    struct worker_listener worker_listener;
    struct job_beginning beginning;
    struct child *workers;
    uint32_t workers_count;
    struct service services[STORAGE_KINDS];
    uint32_t services_count;
    pid_t helper;
    struct error error;
};

static void emit(const struct children *children, struct broker_event event)
{
    children->sink.take(children->sink.context, &event);
}

struct children *children_new(const struct node_options *options, struct event_sink sink,
                              struct error *error)
{
    struct children *children = xcalloc(1, sizeof *children);
    children->options = options;
    children->sink = sink;
    for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
        children->services[children->services_count++].kind = kind;
    for (uint32_t i = 0; i < options->workers; i++)
        APPEND(children, workers)->fd = -1;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (worker_listener_open(&children->worker_listener, options->workers, error))
        return children;
    children_free(children);
    return NULL;
}

static void wait_for_exit(pid_t pid, uint64_t deadline_ms)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    while (pid > 0 && waitpid(pid, NULL, WNOHANG) == 0 && clock_now_ms() < deadline_ms)
        sigtimedwait(&child, NULL, &(struct timespec){.tv_nsec = 50000000});
}

void children_free(struct children *children)
{
    uint64_t now = clock_now_ms();
    EACH (service, children, services)
        if (service->channel != NULL)
            shutdown(channel_fd(service->channel), SHUT_WR);
    EACH (child, children, workers) {
        if (child->fd >= 0)
            close(child->fd);
        channel_free(child->channels[CHANNEL_JOB]);
        channel_free(child->channels[CHANNEL_GROUP]);
        free(child->breakage);
    }
    EACH (child, children, workers)
        wait_for_exit(child->subreaper, now + SUBREAPER_EXIT_MS);
    EACH (service, children, services)
        wait_for_exit(service->pid, now + SERVICE_EXIT_MS);
    end_descendants();
    EACH (service, children, services)
        channel_free(service->channel);
    worker_listener_close(&children->worker_listener);
    free(children->workers);
    free(children);
}

void children_start_worker(struct children *children, uint32_t index, const struct launch *launch,
                           const struct address *coord)
{
    const struct node_options *options = children->options;
    struct child *child = &children->workers[index];
    struct strings arguments = {0};
    struct strings variables = {0};
    child->token = random_id();
    free(child->breakage);
    child->breakage = NULL;
    strings_add(&arguments, SUBREAPER_COMMAND);
    strings_add(&arguments, "%s.%u", options->name, index);
    strings_add(&arguments, "%s/" LOGS_FOLDER "/%s.%u.log", options->dir, options->name, index);
    strings_add_all(&arguments, options->program);
    strings_add(&variables, ENV_BROKER "=%s", children->worker_listener.name);
    strings_add(&variables, ENV_TOKEN "=%" PRIx64, child->token);
    environment_add(&variables, options, launch, coord, index);
    child->fd = spawn_with_socket((struct spawn){.arguments = &arguments, .variables = &variables},
                                  SOCK_SEQPACKET, &child->subreaper);
    child->start_error = child->fd < 0 ? errno : 0;
    strings_clear(&arguments);
    strings_clear(&variables);
}

static void signal_worker(const struct child *child, uint8_t number)
{
    if (child->fd >= 0)
        send(child->fd, &number, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void break_channel(struct children *children, struct child *child, enum channel_role role)
{
    if (child->broken[role])
        return;
    log_warning("%s.%td: %s", children->options->name, child - children->workers,
                children->error.text);
    xreplace(&child->breakage, "its broker has cut it off: %s", children->error.text);
    child->broken[role] = true;
}

void children_act(struct children *children, const struct action *action)
{
    if (action->kind == TO_WORKER) {
        struct child *child = &children->workers[action->target / CHANNEL_ROLES];
        enum channel_role role = action->target % CHANNEL_ROLES;
        /* Once a message is lost the channel is cut, since later ones would mislead the worker. */
        if (child->channels[role] != NULL && !child->broken[role] &&
            !channel_send(child->channels[role], action, &children->error))
            break_channel(children, child, role);
    }
    if (action->kind == DO_TERMINATE_WORKER || action->kind == DO_KILL_WORKER)
        signal_worker(&children->workers[action->target],
                      action->kind == DO_KILL_WORKER ? SIGKILL : SIGTERM);
    if (action->kind == TO_SERVICE || action->kind == DO_START_SERVICE ||
        action->kind == DO_KILL_SERVICE)
        service_act(&children->services[action->target], action, children->options);
}

void children_flush(struct children *children, bool eager)
{
    EACH (child, children, workers)
        for (int role = 0; role < CHANNEL_ROLES; role++)
            if (child->channels[role] != NULL &&
                !channel_flush(child->channels[role], eager, &children->error))
                break_channel(children, child, role);
    EACH (service, children, services)
        service_flush(service, eager);
}

size_t children_max_poll_items(const struct children *children)
{
    return 1 + STORAGE_KINDS + children->worker_listener.callers_count +
           (size_t)children->workers_count * (1 + CHANNEL_ROLES);
}

static size_t add_channel(zmq_pollitem_t *item, const struct channel *channel)
{
    if (channel == NULL)
        return 0;
    *item =
        (zmq_pollitem_t){.fd = channel_fd(channel),
                         .events = ZMQ_POLLIN | (channel_is_blocked(channel) ? ZMQ_POLLOUT : 0)};
    return 1;
}

size_t children_poll_items(struct children *children, zmq_pollitem_t *items, bool *pending)
{
    size_t count = 0;
    *pending = false;
    items[count++] =
        (zmq_pollitem_t){.fd = children->worker_listener.listener, .events = ZMQ_POLLIN};
    EACH (service, children, services) {
        *pending |= service->is_new || service->has_failed;
        count += add_channel(&items[count], service->channel);
    }
    EACH (caller, &children->worker_listener, callers)
        count += add_channel(&items[count], *caller);
    EACH (child, children, workers) {
        *pending |=
            child->start_error != 0 || child->broken[CHANNEL_JOB] || child->broken[CHANNEL_GROUP];
        count += add_channel(&items[count], child->channels[CHANNEL_JOB]);
        count += add_channel(&items[count], child->channels[CHANNEL_GROUP]);
        if (child->fd >= 0)
            items[count++] = (zmq_pollitem_t){.fd = child->fd, .events = ZMQ_POLLIN};
    }
    return count;
}

struct readiness {
    const zmq_pollitem_t *items;
    size_t count;
};

static bool is_readable(struct readiness ready, int fd)
{
    for (size_t i = 0; i < ready.count; i++)
        if (ready.items[i].fd == fd)
            return (ready.items[i].revents & (ZMQ_POLLIN | ZMQ_POLLERR)) != 0;
    return false;
}

static void emit_all(const struct children *children, struct message **list,
                     struct broker_event event)
{
    while (*list != NULL) {
        event.message = *list;
        DL_DELETE(*list, event.message);
        emit(children, event);
        message_unref(event.message);
    }
}

static struct broker_event channel_event(const struct children *children, const struct child *child,
                                         enum channel_role role, enum broker_event_kind kind)
{
    return (struct broker_event){kind, .worker = (uint32_t)(child - children->workers),
                                 .role = role};
}

static void close_channel(struct children *children, struct child *child, enum channel_role role)
{
    child->broken[role] = false;
    if (child->channels[role] == NULL)
        return;
    channel_free(child->channels[role]);
    child->channels[role] = NULL;
    emit(children, channel_event(children, child, role, ON_CHANNEL_CLOSED));
}

static void read_channel(struct children *children, struct child *child, enum channel_role role)
{
    struct message *messages = NULL;
    enum channel_state state = channel_receive(child->channels[role], &messages, &children->error);
    if (state == CHANNEL_BROKEN)
        break_channel(children, child, role);
    emit_all(children, &messages, channel_event(children, child, role, ON_WORKER_MESSAGE));
    if (state == CHANNEL_CLOSED)
        close_channel(children, child, role);
}

/* Reads the rest before closing, since other ranks need the operations that a worker submitted just
 * before its exit. */
static void finish_channel(struct children *children, struct child *child, enum channel_role role)
{
    for (int i = 0; i < LAST_READS && role == CHANNEL_GROUP && child->channels[role] != NULL &&
                    !child->broken[role] &&
                    poll(&(struct pollfd){channel_fd(child->channels[role]), POLLIN, 0}, 1, 0) > 0;
         i++)
        read_channel(children, child, role);
    close_channel(children, child, role);
}

static struct child *child_with_token(const struct children *children, uint64_t token)
{
    EACH (child, children, workers)
        if (child->fd >= 0 && child->token == token)
            return child;
    return NULL;
}

static bool is_connected(const struct channel *channel)
{
    return channel != NULL && poll(&(struct pollfd){channel_fd(channel), POLLRDHUP, 0}, 1, 0) == 0;
}

/* A caller becomes a worker's channel when its HELLO has that worker's token. */
static void read_caller(struct children *children, struct channel **place)
{
    struct message *messages = NULL;
    struct channel *caller = worker_listener_hear(place, &messages);
    if (caller == NULL)
        return;
    struct child *child = child_with_token(children, messages->hello.token);
    enum channel_role role = messages->hello.role;
    if (child != NULL && text_is_set(messages->hello.failure)) {
        struct broker_event event = channel_event(children, child, role, ON_WORKER_FAILS_JOB);
        event.message = messages;
        emit(children, event);
        worker_listener_turn_away(caller, "the job is failing");
        messages_clear(&messages);
        return;
    }
    if (child != NULL && messages->hello.must_finish) {
        emit(children, channel_event(children, child, role, ON_WORKER_MUST_FINISH));
        worker_listener_turn_away(caller, "it is noted");
        messages_clear(&messages);
        return;
    }
    if (child != NULL && messages->hello.asks_first_start) {
        worker_listener_answer(
            caller, &(struct message){MSG_FIRST_START, .first_start = children->beginning});
        messages_clear(&messages);
        return;
    }
    /* A worker's own children inherit its token. */
    if (child == NULL || is_connected(child->channels[role])) {
        worker_listener_turn_away(
            caller,
            child != NULL && role == CHANNEL_GROUP
                ? "this worker has its groups open already; make further ones as subsets of those"
                : "this worker has had its job; give each job its own `paceline "
                  "run`, or unset " ENV_BROKER " to run a second program alone");
        messages_clear(&messages);
        return;
    }
    finish_channel(children, child, role);
    child->channels[role] = caller;
    emit_all(children, &messages, channel_event(children, child, role, ON_WORKER_MESSAGE));
}

/* A worker can connect, submit its operations and exit before we have accepted its connection. */
static void read_all_callers(struct children *children)
{
    struct worker_listener *worker_listener = &children->worker_listener;
    for (uint32_t age = 0; age < worker_listener->callers_count; age++) {
        struct channel **place =
            &worker_listener
                 ->callers[(worker_listener->next_place + age) % worker_listener->callers_count];
        if (*place != NULL)
            read_caller(children, place);
    }
    /* This accepts as many as the listener's queue can hold. */
    for (uint32_t i = 0; i <= worker_listener->callers_count; i++) {
        struct channel **place = worker_listener_accept(worker_listener);
        if (place == NULL)
            break;
        if (*place != NULL)
            read_caller(children, place);
    }
}

bool children_start_helper(struct children *children, const struct spawn *spawn,
                           struct error *error)
{
    if (children->helper > 0)
        kill(children->helper, SIGKILL);
    children->helper = spawn_self(spawn, error);
    return children->helper > 0;
}

static bool is_ours(pid_t pid, const void *context)
{
    const struct children *children = context;
    EACH (child, children, workers)
        if (child->subreaper == pid)
            return true;
    return pid == children->helper || pid == children->services[STORAGE_NODE].pid ||
           pid == children->services[STORAGE_SHARED].pid;
}

void children_reap(struct children *children)
{
    for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG)) > 0;) {
        for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++)
            if (children->services[kind].pid == pid)
                children->services[kind].pid = 0;
        EACH (child, children, workers)
            if (child->subreaper == pid)
                child->subreaper = 0;
        if (children->helper == pid)
            children->helper = 0;
    }
    /* A subreaper that was killed leaves its descendants to us. */
    kill_children(is_ours, children);
}

static void on_worker_exit(struct children *children, struct child *child,
                           const struct subreaper_status *news)
{
    struct broker_event event = channel_event(children, child, CHANNEL_JOB, ON_WORKER_EXITED);
    struct exit_text how = exit_describe(news->status);
    struct error cause;
    read_all_callers(children);
    finish_channel(children, child, CHANNEL_JOB);
    finish_channel(children, child, CHANNEL_GROUP);
    if (child->fd >= 0)
        close(child->fd);
    child->fd = -1;
    child->start_error = 0;
    event.how = how.text;
    event.stderr_tail = child->breakage != NULL ? child->breakage : news->stderr_tail;
    if (news->exec_error != 0) {
        error_set(&cause, "cannot start %s: %s; check its path, its permissions and any #! line",
                  children->options->program[0], strerror(news->exec_error));
        event.exit = EXIT_CANNOT_START;
        event.how = cause.text;
    } else if (news->store_error != 0) {
        error_set(&cause,
                  "was ended, since its store at MASTER_PORT takes callers from any machine and "
                  "cannot be closed (%s); install the paceline package for a PyTorch script, give "
                  "a container CAP_SYS_PTRACE, or accept that with --open-master-port",
                  strerror(news->store_error));
        event.exit = EXIT_CANNOT_START;
        event.how = cause.text;
        event.stderr_tail = "";
    } else if (news->status != 0) {
        event.exit = exit_is_own_error(news->status) ? EXIT_OWN_ERROR : EXIT_KILLED;
    }
    emit(children, event);
}

static void read_subreaper(struct children *children, struct child *child)
{
    struct subreaper_status news;
    ssize_t got = recv(child->fd, &news, sizeof news, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN)
        return;
    if (got != sizeof news)
        news = (struct subreaper_status){.exited = true, .status = SIGKILL};
    if (news.exited) {
        on_worker_exit(children, child, &news);
        return;
    }
    struct broker_event event = channel_event(children, child, CHANNEL_JOB, ON_WORKER_STARTED);
    event.pid = (uint32_t)news.pid;
    emit(children, event);
}

static void handle_worker(struct children *children, struct child *child, struct readiness ready)
{
    for (int role = 0; role < CHANNEL_ROLES; role++) {
        if (child->channels[role] != NULL && is_readable(ready, channel_fd(child->channels[role])))
            read_channel(children, child, role);
        if (child->broken[role])
            close_channel(children, child, role);
    }
    if (child->start_error != 0)
        on_worker_exit(children, child,
                       &(struct subreaper_status){.exec_error = child->start_error});
    else if (child->fd >= 0 && is_readable(ready, child->fd))
        read_subreaper(children, child);
}

void children_set_beginning(struct children *children, struct job_beginning beginning)
{
    children->beginning = beginning;
}

void children_handle(struct children *children, const zmq_pollitem_t *items, size_t count)
{
    struct readiness ready = {items, count};
    EACH (child, children, workers)
        handle_worker(children, child, ready);
    EACH (service, children, services)
        service_handle(service,
                       service->channel != NULL && is_readable(ready, channel_fd(service->channel)),
                       children->sink);
    EACH (caller, &children->worker_listener, callers)
        if (*caller != NULL && is_readable(ready, channel_fd(*caller)))
            read_caller(children, caller);
    if (is_readable(ready, children->worker_listener.listener))
        worker_listener_accept(&children->worker_listener);
}

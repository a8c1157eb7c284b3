#include "broker/io/debug_requests.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/util/xalloc.h"

#define MAX_OUTPUT (4 * MIB)

/* A client that has not asked for this long has gone. */
enum { ABANDONED_MS = 2000 };

static void send_log(const struct debug_requests *debug_requests, struct output answer,
                     struct net_socket *coord)
{
    struct error error = {"there is no such worker"};
    char *text = NULL;
    if (strchr(answer.name, '/') == NULL)
        text = file_tail(
            path_format("%s/" LOGS_FOLDER "/%s.log", debug_requests->options->dir, answer.name)
                .text,
            MAX_OUTPUT, &error);
    answer.text = text;
    answer.error = text == NULL ? error.text : NULL;
    net_send_message(coord, 0, &(struct message){MSG_OUTPUT, .output = answer});
    free(text);
}

/* A Python worker locks this file, and writes its stack there on a signal that is otherwise
 * ignored. See python/paceline/_process/stack.py. */
static void send_stack(const struct debug_requests *debug_requests, struct output answer,
                       bool asked, struct net_socket *coord)
{
    struct path folder = path_format("%s/" LOGS_FOLDER, debug_requests->options->dir);
    struct path name = path_format("%s" STACK_SUFFIX, answer.name);
    struct path path = path_format("%s/%s", folder.text, name.text);
    struct error error = {"it is not running, or is not a Python program that has imported "
                          "paceline; a debugger can attach to the pid in `paceline status`"};
    pid_t pid = strchr(answer.name, '/') == NULL ? folder_lock_holder(folder.text, name.text) : 0;
    char *text = NULL;
    if (access(path_format("%s/%s.log", folder.text, answer.name).text, F_OK) != 0)
        error_set(&error, "there is no such worker; `paceline status` lists them");
    if (pid > 0 && (asked || (truncate(path.text, 0) == 0 && kill(pid, SIGURG) == 0) ||
                    FAIL(&error, "cannot ask it: %s", strerror(errno))))
        text = file_tail(path.text, MAX_OUTPUT, &error);
    answer.text = text;
    answer.error = text == NULL ? error.text : NULL;
    net_send_message(coord, 0, &(struct message){MSG_OUTPUT, .output = answer});
    free(text);
}

void debug_requests_clear(struct debug_requests *debug_requests)
{
    if (debug_requests->checkup.text != NULL && debug_requests->checkup.fd >= 0)
        close(debug_requests->checkup.fd);
    free(debug_requests->checkup.text);
    debug_requests->checkup = (struct checkup){0};
}

/* The checkup runs in a process of its own, since it blocks, and loads the GPUs' driver. */
static bool begin_checkup(struct debug_requests *debug_requests, uint64_t client,
                          struct error *error)
{
    const struct node_options *options = debug_requests->options;
    struct strings arguments = {0};
    int ends[2];
    debug_requests_clear(debug_requests);
    if (pipe2(ends, O_CLOEXEC) != 0)
        return FAIL(error, "cannot make a pipe: %s; raise the limit on open files",
                    strerror(errno));
    strings_add(&arguments, "doctor");
    strings_add(&arguments, "--supervised");
    strings_add(&arguments, "--for-node=%s", options->name);
    strings_add(&arguments, "--dir=%s", options->dir);
    if (options->gpus.items_count > 0)
        strings_add(&arguments, "--gpus=all");
    bool ok = children_start_helper(
        debug_requests->children,
        &(struct spawn){&arguments, .out = ends[1], .dies_with_parent = true}, error);
    strings_clear(&arguments);
    close(ends[1]);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    debug_requests->checkup = (struct checkup){ok ? client : 0, ends[0], xformat("%s", "")};
    return ok;
}

static void read_checkup(struct checkup *checkup)
{
    char block[4096];
    ssize_t got = 1;
    while (checkup->fd >= 0 && (got = read(checkup->fd, block, sizeof block)) > 0)
        xreplace(&checkup->text, "%s%.*s", checkup->text, (int)got, block);
    if (got == 0) {
        close(checkup->fd);
        checkup->fd = -1;
    }
}

static void send_checkup(struct debug_requests *debug_requests, struct output answer,
                         struct net_socket *coord)
{
    struct checkup *checkup = &debug_requests->checkup;
    struct error error;
    bool is_free = checkup->client == 0 || clock_now_ms() > checkup->asked_at_ms + ABANDONED_MS;
    if (checkup->client != answer.client && is_free &&
        !begin_checkup(debug_requests, answer.client, &error))
        answer.error = error.text;
    answer.pending = answer.error != error.text;
    if (checkup->client == answer.client) {
        checkup->asked_at_ms = clock_now_ms();
        read_checkup(checkup);
        answer.text = checkup->text;
        answer.pending = checkup->fd >= 0;
    }
    net_send_message(coord, 0, &(struct message){MSG_OUTPUT, .output = answer});
}

void debug_requests_answer(struct debug_requests *debug_requests, const struct output *request,
                           struct net_socket *coord)
{
    struct output answer = {request->client, request->name, .kind = request->kind};
    if (request->kind == OUTPUT_LOG)
        send_log(debug_requests, answer, coord);
    else if (request->kind == OUTPUT_STACK)
        send_stack(debug_requests, answer, request->pending, coord);
    else if (request->client != 0)
        send_checkup(debug_requests, answer, coord);
}

/* `paceline status` and `paceline stop`. */
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/client.h"
#include "cli/commands.h"
#include "cli/describe.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "coord/dashboard/views.h"

enum { WATCH_MS = 1000, STOP_POLL_MS = 250, EXIT_POLL_MS = 20, LONG_EXIT_MS = 2000 };

static void print_json(const struct status *status)
{
    char *text = view_text(view_status(status));
    puts(text);
    free(text);
}

int command_status(const struct options *options)
{
    struct client client;
    client_open(&client, options);
    for (;;) {
        struct message *message = client_status(&client);
        if (message == NULL)
            return client_close(&client, false);
        if (options->watch && !options->json)
            fputs(isatty(STDOUT_FILENO) ? "\033[H\033[2J" : "\n", stdout);
        if (options->json)
            print_json(&message->status);
        else
            describe_status(stdout, &message->status);
        bool ended = job_has_ended(message->status.state);
        message_unref(message);
        if (fflush(stdout) != 0 || ended || !options->watch)
            return client_close(&client, true);
        poll(NULL, 0, WATCH_MS);
    }
}

static void tell_outcome(const struct status *status)
{
    printf("the job has %s at step %" PRIu64, job_state_names[status->state], status->step);
    if (status->checkpoints > 0)
        printf("; its newest checkpoint is of step %" PRIu64, status->checkpoint.step);
    putchar('\n');
}

static bool is_taken(struct client *client, uint64_t term)
{
    if (client_has_place(client))
        return client_is_live(client) && client->reader.record.term.id == term;
    return client->dir != NULL && (folder_lock_holder(client->dir, RUN_LOCK) != 0 ||
                                   folder_lock_holder(client->dir, COORD_LOCK) != 0);
}

/* So that the job can be started again as soon as `stop` has returned. */
static void wait_until_free(struct client *client)
{
    uint64_t term = client->reader.record.term.id;
    fflush(stdout);
    for (int turn = 0; is_taken(client, term); turn++) {
        if (turn == LONG_EXIT_MS / EXIT_POLL_MS)
            log_info("waiting for the workers to exit");
        poll(NULL, 0, EXIT_POLL_MS);
    }
}

int command_stop(const struct options *options)
{
    struct client client;
    struct strbuf said = {""};
    bool ok = true;
    client_open(&client, options);
    for (;;) {
        /* The coordinator also writes to us unasked when the job ends, just before it exits. */
        struct message *message =
            client.socket == NULL
                ? NULL
                : client_listen(&client, MSG_STATUS, clock_now_ms() + STOP_POLL_MS);
        if (message == NULL)
            message = client_ask(&client, &(struct message){.type = MSG_STOP}, MSG_STATUS);
        if (message == NULL && !client_is_live(&client))
            message = client_status(&client);
        if (message == NULL)
            return client_close(&client, false);
        const struct status *status = &message->status;
        bool ended = job_has_ended(status->state);
        if (client.job_was_cut_short) {
            ok = FAIL(&client.error,
                      "the coordinator has died before the job had stopped, so the steps "
                      "from %" PRIu64 " on are not saved. Nodes that still run may have them: "
                      "start the coordinator again, and then repeat this command",
                      status->checkpoint.step);
        } else if (ended) {
            tell_outcome(status);
            ok = status->state != JOB_FAILED ||
                 FAIL(&client.error, "%s", text_sanitized(status->reason).text);
        } else if (text_is_set(status->reason) && strcmp(status->reason, said.text) != 0) {
            strbuf_set(&said, "%s", status->reason);
            log_info("stopping: %s", text_sanitized(said.text).text);
        }
        message_unref(message);
        if (ended)
            break;
    }
    wait_until_free(&client);
    return client_close(&client, ok);
}

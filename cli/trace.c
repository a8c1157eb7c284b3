/* `paceline trace`: gathering the nodes' timelines, from the nodes or from their folders. */
#include <ctype.h>
#include <dirent.h>
#include <math.h>
#include <poll.h>
#include <stdlib.h>

#include "broker/io/traces.h"
#include "cli/client.h"
#include "cli/commands.h"
#include "cli/perfetto.h"
#include "common/os/clock.h"
#include "common/os/folder.h"
#include "common/os/log.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"

enum { DEFAULT_STEPS = 50, CLOCK_READINGS = 8, LOOK_MS = 100 };

/* Steps up to this leave room to count on. */
#define LAST_STEP ((uint64_t)INT64_MAX)

static bool parse_steps(const char *text, struct node_traces *traces)
{
    char *end;
    traces->first_step = traces->last_step = strtoull(text, &end, 10);
    if (end[0] == '-' && isdigit((unsigned char)end[1]))
        traces->last_step = strtoull(end + 1, &end, 10);
    return isdigit((unsigned char)text[0]) && *end == '\0' &&
           traces->first_step <= traces->last_step && traces->last_step <= LAST_STEP;
}

static void choose_latest(struct node_traces *traces, uint64_t last_step)
{
    traces->last_step = last_step;
    traces->first_step = last_step - min_u64(last_step, DEFAULT_STEPS - 1);
}

static void add(struct node_traces *traces, struct message *message, double offset_us)
{
    if (node_name_is_valid(message->trace.node) && isfinite(offset_us))
        *APPEND(traces, items) = (struct node_trace){message, offset_us};
    else
        message_unref(message);
}

/* NULL on failure. */
static struct message *ask(struct client *client, struct trace request)
{
    request.ticket = random_id();
    struct message *answer =
        client_ask(client, &(struct message){MSG_ASK_TRACE, .ask_trace = request}, MSG_TRACE);
    /* A request that was repeated is answered twice. */
    while (answer != NULL && answer->trace.ticket != request.ticket) {
        message_unref(answer);
        answer = client_listen(client, MSG_TRACE, clock_now_ms() + SILENCE_MS);
        error_set(&client->error, "it does not answer");
    }
    if (answer == NULL || !text_is_set(answer->trace.error))
        return answer;
    error_set(&client->error, "%s", answer->trace.error);
    message_unref(answer);
    return NULL;
}

/* The quickest of several answers was given at about the middle of its trip. */
static bool read_clock(struct client *client, const char *node, double *offset_us)
{
    uint64_t quickest_us = NEVER;
    for (int i = 0; i < CLOCK_READINGS; i++) {
        uint64_t asked_us = clock_now_us();
        struct message *answer = ask(client, (struct trace){.node = node, .first_step = NEVER});
        uint64_t trip_us = clock_now_us() - asked_us;
        if (answer == NULL)
            return false;
        if (trip_us < quickest_us) {
            quickest_us = trip_us;
            *offset_us = (double)asked_us + (double)trip_us / 2 - (double)answer->trace.now_us;
        }
        message_unref(answer);
    }
    return true;
}

/* A fast job soon overwrites its oldest steps, so the clocks come second. */
static void ask_nodes(struct client *client, const struct status *status,
                      struct node_traces *traces)
{
    EACH (node, status, nodes) {
        if (node->state == NODE_DOWN || node->state == NODE_LEFT)
            continue;
        struct message *answer = ask(client, (struct trace){.node = node->name,
                                                            .first_step = traces->first_step,
                                                            .last_step = traces->last_step + 1});
        if (answer != NULL)
            add(traces, answer, 0);
        else
            log_warning("%s is left out: %s", node->name, client->error.text);
    }
    EACH (node, traces, items) {
        const struct trace *trace = &node->message->trace;
        node->offset_us = (trace->wall_seconds - clock_wall_seconds()) * 1e6 +
                          (double)clock_now_us() - (double)trace->now_us;
        read_clock(client, trace->node, &node->offset_us);
    }
}

static void read_folder(const char *dir, struct node_traces *traces)
{
    struct message *message = traces_read(dir);
    if (message != NULL)
        add(traces, message, message->trace.wall_seconds * 1e6 - (double)message->trace.now_us);
}

/* An earlier run may have had more nodes. */
static void keep_latest_run(struct node_traces *traces)
{
    struct trace latest = {.wall_seconds = -INFINITY};
    uint32_t kept = 0;
    EACH (node, traces, items)
        if (node->message->trace.wall_seconds > latest.wall_seconds)
            latest = node->message->trace;
    EACH (node, traces, items) {
        if (node->message->trace.run_id == latest.run_id)
            traces->items[kept++] = *node;
        else
            message_unref(node->message);
    }
    traces->items_count = kept;
}

static void read_folders(const char *dir, bool chosen, struct node_traces *traces)
{
    struct dirent **entries;
    int count = scandir(path_format("%s/" NODES_FOLDER, dir).text, &entries, NULL, versionsort);
    read_folder(dir, traces);
    for (int i = 0; i < count; i++) {
        if (entries[i]->d_name[0] != '.')
            read_folder(path_format("%s/" NODES_FOLDER "/%s", dir, entries[i]->d_name).text,
                        traces);
        free(entries[i]);
    }
    if (count >= 0)
        free(entries);
    keep_latest_run(traces);
    double latest_us = -INFINITY;
    EACH (node, traces, items) {
        EACH (interval, &node->message->trace, intervals) {
            if (chosen || interval->activity != ACTIVITY_COMPUTE ||
                (double)interval->begin_us + node->offset_us < latest_us)
                continue;
            latest_us = (double)interval->begin_us + node->offset_us;
            choose_latest(traces, interval->step);
        }
    }
}

/* The status once the steps are done, or the job has ended. NULL on failure. */
static struct message *await_steps(struct client *client, const struct node_traces *traces,
                                   bool chosen)
{
    for (bool said = false;; said = true) {
        struct message *message = client_status(client);
        const struct status *status = message == NULL ? NULL : &message->status;
        if (status == NULL || !chosen || job_has_ended(status->state) ||
            status->step > traces->last_step ||
            (status->total_steps > 0 && traces->first_step >= status->total_steps) ||
            (status->state == JOB_RUNNING && !status_has_steps(status)))
            return message;
        if (!said)
            log_info("waiting for step %" PRIu64 "; the job is at %" PRIu64, traces->last_step,
                     status->step);
        message_unref(message);
        poll(NULL, 0, LOOK_MS);
    }
}

static bool gather(struct client *client, bool chosen, struct node_traces *traces)
{
    struct message *message = client_is_live(client) ? await_steps(client, traces, chosen) : NULL;
    bool ended = message != NULL && job_has_ended(message->status.state);
    if (message != NULL && !chosen)
        choose_latest(traces, message->status.step);
    /* Its nodes are about to exit, unless the program goes on with something else. */
    for (int turn = 0;
         ended && client->dir != NULL && turn < SILENCE_MS / LOOK_MS && client_is_live(client);
         turn++)
        poll(NULL, 0, LOOK_MS);
    bool live = client_is_live(client);
    bool ok = message != NULL || !live;
    if (!live)
        read_folders(client->dir, chosen, traces);
    else if (message != NULL)
        ask_nodes(client, &message->status, traces);
    message_unref(message);
    return ok && (traces->items_count > 0 ||
                  FAIL(&client->error, "no node has a timeline to give; a node has one while it "
                                       "runs, and leaves it in its own --dir when it exits"));
}

/* Narrows the steps to those of which there is something. */
static bool narrow(struct node_traces *traces, struct error *error)
{
    uint64_t oldest = 0;
    uint64_t first = NEVER;
    uint64_t last = 0;
    EACH (node, traces, items) {
        oldest = max_u64(oldest, node->message->trace.oldest_step);
        EACH (interval, &node->message->trace, intervals) {
            if (!perfetto_shows(traces, &node->message->trace, interval))
                continue;
            first = min_u64(first, interval->step);
            last = max_u64(last, interval->step);
        }
    }
    if (first == NEVER && oldest > traces->last_step)
        return FAIL(error,
                    "the nodes only remember the steps from %" PRIu64 " on; choose --steps "
                    "from there, or ahead of the job",
                    oldest);
    if (first == NEVER && !traces->items[0].message->trace.has_steps)
        return FAIL(error,
                    "the workers have made no call to Paceline, so there is nothing to show; "
                    "a DDP script needs the backend \"paceline\"");
    if (first == NEVER)
        return FAIL(error, "these nodes have done none of those steps; leave out --steps for the "
                           "latest");
    traces->first_step = first;
    traces->last_step = last;
    return true;
}

int command_trace(const struct options *options)
{
    const char *path = options->operands[0];
    struct client client;
    struct node_traces traces = {0};
    if (options->steps != NULL && !parse_steps(options->steps, &traces)) {
        log_error("--steps: '%s' is not FIRST-LAST, as in 100-120\nSee `paceline trace --help`.",
                  options->steps);
        return EXIT_USAGE;
    }
    client_open(&client, options);
    bool ok = gather(&client, options->steps != NULL, &traces) && narrow(&traces, &client.error);
    char *text = ok ? perfetto_text(&traces) : NULL;
    ok = ok && client_write(&client, path, text);
    if (ok && traces.items[0].message->trace.has_steps)
        printf("wrote steps %" PRIu64 " to %" PRIu64 " of ", traces.first_step, traces.last_step);
    else if (ok)
        fputs("wrote the latest operations of ", stdout);
    if (ok)
        printf("%u node%s to %s, for Perfetto\n", traces.items_count, plural(traces.items_count),
               path);
    free(text);
    EACH (node, &traces, items)
        message_unref(node->message);
    free(traces.items);
    return client_close(&client, ok);
}

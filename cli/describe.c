#include "cli/describe.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

#include "common/clock.h"
#include "common/text.h"

PRINTF_LIKE(2, 3) static void add(struct phrase *phrase, const char *format, ...)
{
    size_t length = strlen(phrase->text);
    if (length > 0)
        snprintf(phrase->text + length, sizeof phrase->text - length, "  ");
    length = strlen(phrase->text);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(phrase->text + length, sizeof phrase->text - length, format, arguments);
    va_end(arguments);
}

static void add_time_left(struct phrase *phrase, double seconds_left)
{
    if (!(seconds_left >= 0 && seconds_left < 1e9))
        return;
    unsigned seconds = (unsigned)ceil(seconds_left);
    if (seconds >= 3600)
        add(phrase, "%u:%02u:%02u left", seconds / 3600, seconds / 60 % 60, seconds % 60);
    else
        add(phrase, "%u:%02u left", seconds / 60, seconds % 60);
}

struct phrase describe_pace(const struct status *status)
{
    struct phrase phrase = {""};
    unsigned training = 0;
    EACH (node, status, nodes)
        EACH (worker, node, workers)
            training += worker->state == WORKER_TRAINING;
    if (!isnan(status->loss))
        add(&phrase, "loss %#.4g", status->loss);
    if (status->state != JOB_RUNNING)
        return phrase;
    if (status->samples_per_second > 0)
        add(&phrase, "%.*f samples/s", status->samples_per_second < 100,
            status->samples_per_second);
    add(&phrase, "%u worker%s", training, plural(training));
    add_time_left(&phrase, status->seconds_left);
    return phrase;
}

static void describe_wait(FILE *out, const struct worker_status *worker, int width)
{
    char since[16] = "";
    struct tm local;
    if (!(worker->waiting_seconds >= 0 && worker->waiting_seconds < 1e9))
        return;
    time_t began = (time_t)(clock_wall_seconds() - worker->waiting_seconds);
    if (localtime_r(&began, &local) != NULL)
        strftime(since, sizeof since, "%T", &local);
    fprintf(out, "%*s  waits for %s in %s, since %s (%.0f s)\n", width, "",
            text_is_set(worker->waiting_for) ? worker->waiting_for : "the data", worker->operation,
            since, worker->waiting_seconds);
}

static void describe_worker(FILE *out, const struct worker_status *worker,
                            const struct status *status, int width)
{
    fprintf(out, "  %-*s  %-9s  %7.0u  ", width - 2, worker->name,
            worker_state_names[worker->state], worker->pid);
    if (status->mode == MODE_ASYNC)
        fprintf(out, "%" PRIu64 " step%s done, ", worker->commits, plural(worker->commits));
    else if (status_has_steps(status))
        fprintf(out, "step %" PRIu64 ", %u slot%s, ", worker->step, worker->slots,
                plural(worker->slots));
    fprintf(out, "%u restart%s%s%s\n", worker->restarts, plural(worker->restarts),
            text_is_set(worker->gpu) ? ", on " : "", text_is_set(worker->gpu) ? worker->gpu : "");
    if (text_is_set(worker->operation))
        describe_wait(out, worker, width);
}

static void describe_node(FILE *out, const struct node_status *node, const struct status *status,
                          int width)
{
    fprintf(out, "%-*s  %-9s  ", width, node->name, node_state_names[node->state]);
    /* A precision of 0 prints nothing for a process that has no pid. */
    fprintf(out, "%7.0u  %s%s", node->pid, node->address,
            node->sum == SUM_NCCL ? ", sums with NCCL" : "");
    if (node->shard > 0)
        fprintf(out, ", %.0f%% of the parameters", 100 * node->shard);
    if (node->backup > 0)
        fprintf(out, ", a backup of %.0f%%", 100 * node->backup);
    fputs(node->sequencer ? ", the sequencer\n" : "\n", out);
    EACH (worker, node, workers)
        describe_worker(out, worker, status, width);
}

static void describe_staleness(FILE *out, const struct staleness *staleness)
{
    uint64_t commits = 0;
    EACH (bucket, staleness, buckets)
        commits += bucket->commits;
    if (commits == 0)
        return;
    fprintf(out,
            "staleness   mean %.1f, most %" PRIu64 ", bound %" PRIu64 "; %" PRIu64
            " step%s computed again\n%10s",
            staleness->mean, staleness->most, staleness->bound, staleness->recomputed,
            plural(staleness->recomputed), "");
    EACH (bucket, staleness, buckets) {
        if (bucket->commits == 0)
            continue;
        fputs("  ", out);
        if (bucket->up_to > 2)
            fprintf(out, "%" PRIu64 "-", bucket->up_to / 2 + 1);
        fprintf(out, "%" PRIu64 ": %.1f%%", bucket->up_to,
                100 * (double)bucket->commits / (double)commits);
    }
    fputc('\n', out);
}

void describe_status(FILE *out, const struct status *status)
{
    fprintf(out, "state       %s%s%s\n", job_state_names[status->state],
            text_is_set(status->reason) ? ": " : "",
            text_is_set(status->reason) ? status->reason : "");
    if (status_has_steps(status)) {
        struct phrase pace = describe_pace(status);
        fprintf(out, "step        %" PRIu64, status->step);
        if (status->total_steps > 0)
            fprintf(out, " of %" PRIu64 ", in epoch %" PRIu64, status->total_steps, status->epoch);
        fputc('\n', out);
        if (pace.text[0] != '\0')
            fprintf(out, "progress    %s\n", pace.text);
        if (!isnan(status->lr))
            fprintf(out, "lr          %g\n", status->lr);
        describe_staleness(out, &status->staleness);
        if (status->checkpoints > 0)
            fprintf(out, "checkpoint  step %" PRIu64, status->checkpoint.step);
        else
            fputs("checkpoint  none yet", out);
        fputs(status->saving ? ", and one is being saved\n" : "\n", out);
        if (status->state != JOB_RUNNING && text_is_set(status->checkpoint_problem))
            fprintf(out, "problem     %s\n", status->checkpoint_problem);
    }
    int width = 0;
    EACH (node, status, nodes)
        width = (int)max_u64((uint64_t)width, strlen(node->name) + strlen("  .000"));
    if (status->nodes_count > 0)
        fprintf(out, "\n%-*s  %-9s  %7s\n", width, "NAME", "STATE", "PID");
    EACH (node, status, nodes)
        describe_node(out, node, status, width);
}

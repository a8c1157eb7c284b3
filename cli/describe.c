#include "cli/describe.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>
#include <time.h>

#include "common/os/clock.h"
#include "common/util/text.h"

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

struct figure {
    char text[24];
};

static struct figure as_clock(double seconds_up)
{
    struct figure figure;
    unsigned seconds = (unsigned)ceil(seconds_up);
    if (seconds >= 3600)
        snprintf(figure.text, sizeof figure.text, "%u:%02u:%02u", seconds / 3600, seconds / 60 % 60,
                 seconds % 60);
    else
        snprintf(figure.text, sizeof figure.text, "%u:%02u", seconds / 60, seconds % 60);
    return figure;
}

static bool is_duration(double seconds)
{
    return seconds >= 0 && seconds < 1e9;
}

static struct figure as_duration(double seconds)
{
    struct figure figure = {"-"};
    if (is_duration(seconds) && seconds >= 60)
        return as_clock(seconds);
    if (is_duration(seconds))
        snprintf(figure.text, sizeof figure.text, "%.1f s", seconds);
    return figure;
}

static struct figure as_percent(double share)
{
    struct figure figure = {"-"};
    if (share >= 0 && share <= 1)
        snprintf(figure.text, sizeof figure.text, "%.0f%%", 100 * share);
    return figure;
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
    else if (status->steps_per_second > 0)
        add(&phrase, "%.*f steps/s", status->steps_per_second < 100, status->steps_per_second);
    add(&phrase, "%u worker%s", training, plural(training));
    if (is_duration(status->seconds_left))
        add(&phrase, "%s left", as_clock(status->seconds_left).text);
    return phrase;
}

static void describe_wait(FILE *out, const struct worker_status *worker, int width)
{
    char since[16] = "";
    struct tm local;
    if (!is_duration(worker->operation_seconds))
        return;
    time_t began = (time_t)(clock_wall_seconds() - worker->operation_seconds);
    if (localtime_r(&began, &local) != NULL)
        strftime(since, sizeof since, "%T", &local);
    fprintf(out, "%*s  waits for %s in %s, since %s (%.0f s)\n", width, "",
            text_is_set(worker->waiting_for) ? worker->waiting_for : "the data",
            text_sanitized(worker->operation).text, since, worker->operation_seconds);
}

static void describe_worker(FILE *out, const struct worker_status *worker,
                            const struct status *status, int width)
{
    fprintf(out, "  %-*s  %-9s  %7.0u", width - 2, worker->name, worker_state_names[worker->state],
            worker->pid);
    if (status->mode == MODE_ASYNC)
        fprintf(out, "  %7" PRIu64, worker->commits);
    else if (status_has_steps(status))
        fprintf(out, "  %7" PRIu64 "  %5u", worker->step, worker->slots);
    fprintf(out, "  %9s  %8s  %4s  %6s  %8u%s%s\n", as_duration(worker->computing_seconds).text,
            as_duration(worker->waiting_seconds).text, as_percent(worker->busy).text,
            as_duration(worker->heartbeat_seconds).text, worker->restarts,
            text_is_set(worker->gpu) ? "  on " : "", text_is_set(worker->gpu) ? worker->gpu : "");
    if (text_is_set(worker->operation))
        describe_wait(out, worker, width);
}

static void describe_node(FILE *out, const struct node_status *node, const struct status *status,
                          int width)
{
    fprintf(out, "%-*s  %-9s  ", width, node->name, node_state_names[node->state]);
    /* A precision of 0 prints nothing for a process that has no pid. */
    fprintf(out, "%7.0u  %s%s", node->pid, text_sanitized(node->address).text,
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

static void describe_progress(FILE *out, const struct status *status)
{
    struct phrase pace = describe_pace(status);
    fprintf(out, "step        %" PRIu64, status->step);
    if (status->total_steps > 0)
        fprintf(out, " of %" PRIu64 ", in epoch %" PRIu64, status->total_steps, status->epoch);
    fputc('\n', out);
    if (pace.text[0] != '\0')
        fprintf(out, "progress    %s\n", pace.text);
    if (!isnan(status->lr))
        fprintf(out, "lr          %g\n", status->lr);
    EACH (metric, status, metrics)
        fprintf(out, "%-12s%s %.6g, at step %" PRIu64 "\n",
                metric == status->metrics ? "logged" : "", text_sanitized(metric->name).text,
                metric->value, metric->step);
    if (!isnan(status->goodput))
        fprintf(out, "goodput     %.1f%%: %s lost of %s\n", 100 * status->goodput,
                as_duration(status->lost_seconds).text, as_duration(status->seconds).text);
    describe_staleness(out, &status->staleness);
    if (status->checkpoints > 0)
        fprintf(out, "checkpoint  step %" PRIu64, status->checkpoint.step);
    else
        fputs("checkpoint  none yet", out);
    fputs(status->saving ? ", and one is being saved\n" : "\n", out);
    if (status->state != JOB_RUNNING && text_is_set(status->checkpoint_problem))
        fprintf(out, "problem     %s\n", text_sanitized(status->checkpoint_problem).text);
}

static void describe_transfer(FILE *out, const struct transfer_status *transfer)
{
    fprintf(out, "transfer    %s to %s",
            transfer->kind == DOWNLOAD_STATE ? "the state" : "a share of a checkpoint",
            transfer->to);
    if (text_is_set(transfer->from))
        fprintf(out, ", from %s", transfer->from);
    if (transfer->total_bytes > 0)
        fprintf(out, ": %.1f of %.1f MiB", (double)transfer->bytes / MIB,
                (double)transfer->total_bytes / MIB);
    if (transfer->stalled_seconds >= 2)
        fprintf(out, ", no progress for %s", as_duration(transfer->stalled_seconds).text);
    if (text_is_set(transfer->problem))
        fprintf(out, ": %s", text_sanitized(transfer->problem).text);
    fputc('\n', out);
}

void describe_status(FILE *out, const struct status *status)
{
    fprintf(out, "state       %s%s%s\n", job_state_names[status->state],
            text_is_set(status->reason) ? ": " : "", text_sanitized(status->reason).text);
    if (status_has_steps(status))
        describe_progress(out, status);
    EACH (transfer, status, transfers)
        describe_transfer(out, transfer);
    if (status->bottleneck.kind != BOTTLENECK_NONE)
        fprintf(out, "bottleneck  %s\n", text_sanitized(status->bottleneck.text).text);
    if (status->faults > 0)
        fprintf(out, "faults      %" PRIu64 "%s: %s\n", status->faults,
                status->faults > 1 ? ", the first" : "", text_sanitized(status->first_fault).text);
    int width = 0;
    EACH (node, status, nodes)
        width = (int)max_u64((uint64_t)width, strlen(node->name) + strlen("  .00"));
    if (status->nodes_count > 0)
        fprintf(out, "\n%-*s  %-9s  %7s%s  COMPUTING   WAITING  BUSY   HEARD  RESTARTS\n", width,
                "NAME", "STATE", "PID",
                status->mode == MODE_ASYNC ? "    STEPS"
                : status_has_steps(status) ? "     STEP  SLOTS"
                                           : "");
    EACH (node, status, nodes)
        describe_node(out, node, status, width);
    if (status->departed_nodes > 0)
        fprintf(out, "and %" PRIu64 " earlier node%s; see `paceline events`\n",
                status->departed_nodes, plural(status->departed_nodes));
}

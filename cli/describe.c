#include "cli/describe.h"

#include <math.h>
#include <stdarg.h>
#include <string.h>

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

static void describe_node(FILE *out, const struct node_status *node, int width)
{
    fprintf(out, "%-*s  %-9s  ", width, node->name, node_state_names[node->state]);
    /* A precision of 0 prints nothing for a process that has no pid. */
    fprintf(out, "%7.0u  %s\n", node->pid, node->address);
    EACH (worker, node, workers)
        fprintf(out, "  %-*s  %-9s  %7.0u  step %" PRIu64 ", %u slot%s, %u restart%s\n", width - 2,
                worker->name, worker_state_names[worker->state], worker->pid, worker->step,
                worker->slots, plural(worker->slots), worker->restarts, plural(worker->restarts));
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
        describe_node(out, node, width);
}

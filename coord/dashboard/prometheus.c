#include "coord/dashboard/prometheus.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"

struct writer {
    FILE *out;
    const char *name, *help; /* Of the current family. The help is NULL once written. */
};

struct label {
    const char *name, *value;
};

#define LABELS(...) ((const struct label[]){__VA_ARGS__, {NULL}})

static void begin(struct writer *writer, const char *name, const char *help)
{
    writer->name = name;
    writer->help = help;
}

static void write_label(FILE *out, const struct label *label)
{
    char *value = xformat("%s", label->value == NULL ? "" : label->value);
    text_repair_utf8(value);
    fprintf(out, "%s=\"", label->name);
    for (const char *at = value; *at != '\0'; at++) {
        if (strchr("\\\"\n", *at) != NULL)
            fputc('\\', out);
        fputc(*at == '\n' ? 'n' : *at, out);
    }
    fputc('"', out);
    free(value);
}

/* A value that is not known is left out. `labels` may be NULL. */
static void sample(struct writer *writer, const struct label *labels, double value)
{
    const char *ending = strrchr(writer->name, '_');
    if (!isfinite(value))
        return;
    if (writer->help != NULL)
        fprintf(writer->out, "# HELP paceline_%s %s\n# TYPE paceline_%s %s\n", writer->name,
                writer->help, writer->name,
                ending != NULL && strcmp(ending, "_total") == 0 ? "counter" : "gauge");
    writer->help = NULL;
    fprintf(writer->out, "paceline_%s", writer->name);
    for (const struct label *label = labels; label != NULL && label->name != NULL; label++) {
        fputc(label == labels ? '{' : ',', writer->out);
        write_label(writer->out, label);
    }
    fprintf(writer->out, "%s %.15g\n", labels == NULL ? "" : "}", value);
}

static void single(struct writer *writer, const char *name, double value, const char *help)
{
    begin(writer, name, help);
    sample(writer, NULL, value);
}

static void write_job(struct writer *writer, const struct status *status)
{
    const struct bottleneck *bottleneck = &status->bottleneck;
    begin(writer, "state", "1 for the state that the job is in.");
    for (unsigned state = 0; job_state_names[state] != NULL; state++)
        sample(writer, LABELS({"state", job_state_names[state]}), state == status->state);
    single(writer, "step", (double)status->step, "Steps that are complete.");
    single(writer, "total_steps", status->total_steps == 0 ? NAN : (double)status->total_steps,
           "Steps of the whole job.");
    single(writer, "loss", status->loss, "The loss of the latest step.");
    single(writer, "learning_rate", status->lr, "The learning rate that the latest step applied.");
    single(writer, "samples_per_second", status->samples_per_second, "Recent throughput.");
    single(writer, "steps_per_second", status->steps_per_second, "Recent throughput.");
    single(writer, "remaining_seconds", status->seconds_left, "Time left at the recent pace.");
    single(writer, "goodput_ratio", status->goodput,
           "The share of the job's time that went into steps that were not done again.");
    single(writer, "elapsed_seconds", status->seconds, "The job's time, over all its runs.");
    single(writer, "lost_seconds", status->lost_seconds, "Of that, what faults and stalls took.");
    single(writer, "faults_total", (double)status->faults, "Faults in this run of the job.");
    single(writer, "checkpoint_step",
           status->checkpoints == 0 ? NAN : (double)status->checkpoint.step,
           "The step of the newest checkpoint.");
    single(writer, "checkpoint_problem", text_is_set(status->checkpoint_problem),
           "1 while a disk fails to take checkpoints or the database.");
    begin(writer, "bottleneck", "1 for what holds the job up, if anything does.");
    if (bottleneck->kind != BOTTLENECK_NONE)
        sample(writer,
               LABELS({"kind", bottleneck_kind_names[bottleneck->kind]}, {"name", bottleneck->name},
                      {"peer", bottleneck->peer}),
               1);
    begin(writer, "logged", "The latest value that the program has logged under this name.");
    EACH (metric, status, metrics)
        sample(writer, LABELS({"name", metric->name}), metric->value);
    begin(writer, "logged_step", "The step of that value.");
    EACH (metric, status, metrics)
        sample(writer, LABELS({"name", metric->name}), (double)metric->step);
}

enum worker_figure { SLOTS, RESTARTS, COMPUTING, WAITING, HEARTBEAT, WORKER_FIGURES };

static const struct writer worker_families[WORKER_FIGURES] = {
    [SLOTS] = {.name = "worker_slots", "Slots that the worker has."},
    [RESTARTS] = {.name = "worker_restarts_total", "Times that it has been started again."},
    [COMPUTING] = {.name = "worker_computing_seconds_total", "Time in which it was at work."},
    [WAITING] = {.name = "worker_waiting_seconds_total", "Time in which it waited for others."},
    [HEARTBEAT] = {.name = "worker_heartbeat_age_seconds", "Time since its last sign of life."},
};

static double figure_of(const struct worker_status *worker, enum worker_figure figure)
{
    const double figures[WORKER_FIGURES] = {[SLOTS] = worker->slots,
                                            [RESTARTS] = worker->restarts,
                                            [COMPUTING] = worker->computing_seconds,
                                            [WAITING] = worker->waiting_seconds,
                                            [HEARTBEAT] = worker->heartbeat_seconds};
    return figures[figure];
}

static void write_members(struct writer *writer, const struct status *status)
{
    begin(writer, "node_state", "1 for the state that the node is in.");
    EACH (node, status, nodes)
        for (unsigned state = 0; node_state_names[state] != NULL; state++)
            sample(writer, LABELS({"node", node->name}, {"state", node_state_names[state]}),
                   state == node->state);
    begin(writer, "worker_state", "1 for the state that the worker is in.");
    EACH (node, status, nodes)
        EACH (worker, node, workers)
            for (unsigned state = 0; worker_state_names[state] != NULL; state++)
                sample(writer,
                       LABELS({"node", node->name}, {"worker", worker->name},
                              {"state", worker_state_names[state]}),
                       state == worker->state);
    for (enum worker_figure figure = 0; figure < WORKER_FIGURES; figure++) {
        begin(writer, worker_families[figure].name, worker_families[figure].help);
        EACH (node, status, nodes)
            EACH (worker, node, workers)
                sample(writer, LABELS({"node", node->name}, {"worker", worker->name}),
                       figure_of(worker, figure));
    }
}

char *prometheus_text(const struct status *status)
{
    char *text = NULL;
    size_t size;
    struct writer writer = {or_abort(open_memstream(&text, &size))};
    write_job(&writer, status);
    write_members(&writer, status);
    fclose(writer.out);
    return or_abort(text);
}

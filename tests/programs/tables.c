/* Makes the calls that the PyTorch adapter makes for a model of TEST_LAYERS layers, each with a
 * gradient and a buffer of statistics. Gradients are added in buckets, from the last layer to the
 * first. It exits with status 3 if a result is wrong.
 *
 * Layer n has TEST_WIDTH + n elements. TEST_CHECKS=0 spares the program's own copies from its GPU.
 * TEST_ROUNDED=1 allows a result to be off by a percent. With TEST_STREAM=1 each worker brings its
 * own batches.
 */
#include <math.h>
#include <paceline.h>
#include <stdlib.h>

#include "mirror.h"
#include "script.h"

enum { MOST_LAYERS = 512, BUCKETS = 3, STATISTICS = 16, BATCH = 24, MOST_PASSES = 64 };

struct group {
    uint32_t segments[MOST_LAYERS];
    void *data[MOST_LAYERS];
    struct mirror twins[MOST_LAYERS];
};

static uint64_t layers, width;
static struct group gradients, results, buffers;
static float *host;
static bool some_differ;

static pace_table table_of(const struct group *group, uint64_t begin, uint64_t end)
{
    return (pace_table){sizeof(pace_table), group->segments + begin, group->data + begin,
                        end - begin};
}

static float gradient_at(uint64_t layer, uint64_t element)
{
    return (float)(1 + (layer * 31 + element) % 97);
}

static void add_twin(struct group *group, uint64_t layer, uint32_t segment, uint64_t count)
{
    float *own = calloc(count, sizeof *own);
    for (uint64_t i = 0; group == &gradients && i < count; i++)
        own[i] = gradient_at(layer, i);
    group->segments[layer] = segment;
    group->twins[layer] = mirror_new(own, count * sizeof *own);
    group->data[layer] = group->twins[layer].shown;
    if (group->data[layer] != own)
        free(own);
}

static void add_layers(pace_job *job, struct group *group, pace_role role, const char *kind)
{
    for (uint64_t i = 0; i < layers; i++) {
        char name[32];
        uint32_t segment = 0;
        uint64_t count = role == PACE_GRADIENT ? width + i : STATISTICS;
        snprintf(name, sizeof name, "%s%d", kind, (int)i);
        pace_segment_add(job, name, role, PACE_F32, 1, &count, &segment);
        add_twin(group, i, segment, count);
        if (role == PACE_GRADIENT)
            add_twin(&results, i, segment, count);
    }
}

static void compute(pace_job *job, const pace_batch *batch, const double *loss, uint32_t flags)
{
    pace_table statistics = table_of(&buffers, 0, layers);
    double weight = batch->count == 0 ? BATCH : batch->count;
    dawdle();
    if (pace_gpu() >= 0)
        pace_backward_on_gpu(job, loss, weight);
    else
        pace_backward(job, *loss, weight);
    for (uint64_t i = BUCKETS + 1; i-- > 0;) {
        pace_table bucket =
            table_of(&gradients, layers * i / (BUCKETS + 1), layers * (i + 1) / (BUCKETS + 1));
        if (i == 0) {
            pace_buffers_add_changes(job, &statistics);
            pace_buffers_restore(job, &statistics);
        }
        pace_add_table(job, &bucket);
    }
    pace_add(job, flags, &(int8_t){1});
}

static bool is_right(pace_job *job)
{
    pace_result result = PACE_RESULT_INIT;
    float slack = setting("ROUNDED", 0) != 0 ? 0.01F : 0;
    pace_step_result(job, &result);
    bool right = result.discarded || fabs(result.loss - 2.5) < 1e-9;
    for (uint64_t i = 0; !result.discarded && i < layers && setting("CHECKS", 1) != 0; i++) {
        mirror_get(results.twins[i], host, (width + i) * sizeof *host);
        const float *values = pace_gpu() >= 0 ? host : results.data[i];
        for (uint64_t k = 0; k < width + i; k++) {
            right &= fabsf(values[k] - gradient_at(i, k)) <= slack * gradient_at(i, k);
            some_differ |= values[k] != gradient_at(i, k);
        }
    }
    return right;
}

/* Appends a line to the log: the step, the samples of each of its passes, and after a colon what
 * the double has counted so far. */
static void log_step(uint64_t step, const uint32_t *passes, uint32_t count)
{
    FILE *log = open_log();
    FILE *counters = open_to_read("gpu-counters");
    fprintf(log, "%llu", (unsigned long long)step);
    for (uint32_t i = 0; i < count; i++)
        fprintf(log, " %u", passes[i]);
    fputs(" :", log);
    for (unsigned long long word; counters != NULL && fread(&word, sizeof word, 1, counters) == 1;)
        fprintf(log, " %llu", word);
    fputs("\n", log);
    fclose(log);
    if (counters != NULL)
        fclose(counters);
}

int main(void)
{
    static double loss = 2.5;
    static int64_t steps;
    pace_options options = PACE_OPTIONS_INIT;
    options.stream = setting("STREAM", 0) != 0;
    options.samples = options.batch_size = options.stream ? 0 : BATCH;
    options.steps = setting("STEPS", 100000);
    options.merge_slots = !options.stream && setting("MERGES", 1) != 0;
    layers = setting("LAYERS", 12) % MOST_LAYERS;
    width = setting("WIDTH", 100);
    host = calloc(width + layers, sizeof *host);

    pace_job *job;
    uint32_t flags = 0;
    pace_job_new(&options, &job);
    mirror_open(job, pace_gpu());
    add_layers(job, &gradients, PACE_GRADIENT, "weight");
    pace_segment_add(job, "flags", PACE_MAXIMUM, PACE_I8, 0, NULL, &flags);
    add_layers(job, &buffers, PACE_AVERAGE, "mean");
    pace_state_add_tensor(job, "steps", PACE_I64, 0, NULL, &steps);
    struct mirror loss_twin = mirror_new(&loss, sizeof loss);
    pace_table statistics = table_of(&buffers, 0, layers);
    pace_table read = table_of(&results, 0, layers);

    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        hold_on_cue(step.number);
        if (options.stream)
            pace_job_position(job);
        pace_buffers_keep(job, &statistics);
        uint32_t passes[MOST_PASSES];
        uint32_t count = 0;
        while (pace_next_batch(job, &batch) == PACE_OK) {
            passes[count++ % MOST_PASSES] = batch.count;
            compute(job, &batch, loss_twin.shown, flags);
        }
        pace_read(job, flags, &(int8_t){0}, NULL);
        pace_read_table(job, &read);
        pace_read_table(job, &statistics);
        if (!is_right(job) && pace_job_error(job)[0] == '\0')
            return 3;
        log_step(step.number, passes, count < MOST_PASSES ? count : MOST_PASSES);
        steps++;
    }
    if (status != PACE_END)
        fprintf(stderr, "%s\n", pace_job_error(job));
    if (some_differ)
        puts("some were rounded");
    pace_job_free(job);
    free(host);
    return status < 0;
}

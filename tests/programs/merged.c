/* A regression that leaves its updates to the library, and so runs in every mode. Its state counts
 * how often each sample has reached a result. It logs each step, and writes its final state. */
#include <math.h>
#include <paceline.h>
#include <stdlib.h>

#include "script.h"

enum { SAMPLES = 203, MAX_EPOCHS = 64, FEATURES = 6, BLOCK = 64 };
enum { WEIGHTS, BALLAST, COUNTS, AVERAGE, PEAK };

static uint64_t ballast_size;
static float *ballast, *ballast_gradient;
static double weights[FEATURES], momentum[FEATURES], counts[MAX_EPOCHS][SAMPLES], average;
static int64_t peak = -SAMPLES;

static void declare(pace_job *job, const char *name, pace_role role, pace_dtype dtype,
                    uint64_t count, pace_parameter parameter)
{
    uint32_t segment;
    parameter.size = sizeof parameter;
    pace_segment_add(job, name, role, dtype, 1, &count, &segment);
    pace_state_add_tensor(job, name, dtype, 1, &count, parameter.values);
    if (!setting("UNBOUND", 0))
        pace_parameter_set(job, segment, &parameter);
}

static void describe(pace_job *job)
{
    pace_optimizer sgd = PACE_OPTIMIZER_INIT;
    bool has_momentum = setting("MOMENTUM", 0);
    declare(job, "model/weights", PACE_GRADIENT, PACE_F64, FEATURES,
            (pace_parameter){.values = weights, .moments = {has_momentum ? momentum : NULL}});
    declare(job, "model/ballast", PACE_GRADIENT, PACE_F32, ballast_size,
            (pace_parameter){.values = ballast, .group = 1});
    declare(job, "counts", PACE_TOTAL, PACE_F64, (uint64_t)MAX_EPOCHS * SAMPLES,
            (pace_parameter){.values = counts});
    declare(job, "average", PACE_AVERAGE, PACE_F64, 1, (pace_parameter){.values = &average});
    declare(job, "peak", PACE_MAXIMUM, PACE_I64, 1, (pace_parameter){.values = &peak});
    if (has_momentum)
        pace_state_add_tensor(job, "momentum", PACE_F64, 1, &(uint64_t){FEATURES}, momentum);
    sgd.lr = 0.02;
    sgd.momentum = has_momentum ? 0.5 : 0;
    pace_optimizer_set(job, 0, &sgd);
    sgd.lr = 1;
    sgd.momentum = 0;
    pace_optimizer_set(job, 1, &sgd);
}

static double feature(uint64_t sample, uint64_t k)
{
    return sin((double)(sample * 7 + k * k * 13 + sample * k));
}

static void compute(pace_job *job, const pace_batch *batch, FILE *log)
{
    static double seen[MAX_EPOCHS][SAMPLES];
    double gradient[FEATURES] = {0};
    double loss = 0;
    int64_t highest = peak;
    for (uint32_t n = 0; n < batch->count; n++) {
        uint64_t sample = batch->indices[n];
        double miss = -cos((double)sample);
        for (uint64_t k = 0; k < FEATURES; k++)
            miss += (weights[k] - (double)k) * feature(sample, k);
        for (uint64_t k = 0; k < FEATURES; k++)
            gradient[k] += miss * feature(sample, k) / batch->count;
        loss += miss * miss / batch->count;
        seen[batch->epoch][sample] = 1;
        highest = (int64_t)sample - SAMPLES > highest ? (int64_t)sample - SAMPLES : highest;
        fprintf(log, "%s%llu", n == 0 ? " " : ",", (unsigned long long)sample);
    }
    pace_backward(job, loss, batch->count);
    pace_add(job, WEIGHTS, gradient);
    pace_add(job, BALLAST, ballast_gradient);
    pace_add(job, COUNTS, seen);
    pace_add(job, AVERAGE, &(double){0.9 * average + 0.1 * loss});
    pace_add(job, PEAK, &highest);
    for (uint32_t n = 0; n < batch->count; n++)
        seen[batch->epoch][batch->indices[n]] = 0;
}

/* The values of a map show that its calls saw the same weights as this worker has. */
static void check_with_map(pace_job *job)
{
    pace_result result = PACE_RESULT_INIT;
    const void *value;
    pace_map_begin(job, 4);
    for (uint32_t index; pace_map_next(job, &index) == PACE_OK;)
        pace_map_put(job, &weights[1], sizeof(double));
    pace_step_result(job, &result);
    for (uint32_t i = 0;
         !result.discarded && pace_map_get(job, i, &value, NULL) == PACE_OK && i < 3; i++)
        if (*(const double *)value != weights[1])
            pace_job_fail(job, "a map has run on other weights");
}

/* A line has the step, whether it is merged, its first weights, and the samples of each pass. */
static bool take_step(pace_job *job, const pace_step *step, FILE *log)
{
    pace_batch batch = PACE_BATCH_INIT;
    uint64_t map_every = setting("MAP_EVERY", 0);
    if (cue("QUIT", step->number)) {
        pace_job_leave(job, false);
        return false;
    }
    fprintf(log, "%llu %d", (unsigned long long)step->number, step->merged);
    for (int k = 0; k < FEATURES; k++)
        fprintf(log, " %.17g", weights[k]);
    while (pace_next_batch(job, &batch) == PACE_OK) {
        hold_on_cue(step->number);
        compute(job, &batch, log);
        dawdle();
    }
    fputc('\n', log);
    fflush(log);
    pace_update(job);
    if (map_every > 0 && (step->number + 1) % map_every == 0)
        check_with_map(job);
    if (cue("STOP", step->number))
        pace_job_pause(job);
    return true;
}

static void write_final(uint64_t epochs)
{
    FILE *out = open_final();
    fprintf(out, "{\"ballast\": [%.9g, %.9g], \"average\": %.17g, \"peak\": %lld, \"weights\": [",
            ballast[0], ballast[ballast_size - 1], average, (long long)peak);
    for (int k = 0; k < FEATURES; k++)
        fprintf(out, "%s%.17g", k > 0 ? ", " : "", weights[k]);
    fputs("], \"counts\": [", out);
    for (uint64_t i = 0; i < epochs * SAMPLES; i++)
        fprintf(out, "%s%g", i > 0 ? "," : "", counts[i / SAMPLES][i % SAMPLES]);
    fputs("]}\n", out);
    fclose(out);
}

int main(void)
{
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = SAMPLES;
    options.batch_size = 8;
    options.merge_slots = true;
    options.epochs = setting("EPOCHS", 4);
    if (setting("STREAM", 0) > 0)
        options = (pace_options){sizeof options, .stream = true};
    ballast_size = setting("BALLAST", BLOCK);
    ballast = calloc(ballast_size, sizeof *ballast);
    ballast_gradient = calloc(ballast_size, sizeof *ballast_gradient);
    /* Beside the first of their block, the others are too small for four bits. */
    for (uint64_t k = 0; k < ballast_size; k++)
        ballast_gradient[k] = k % BLOCK == 0 ? -1 : -0.01F;

    pace_job *job;
    pace_step step = PACE_STEP_INIT;
    pace_status status;
    FILE *log = open_log();
    pace_job_new(&options, &job);
    describe(job);
    while ((status = pace_next_step(job, &step)) == PACE_OK && take_step(job, &step, log))
        continue;
    if (status == PACE_END)
        write_final(options.epochs);
    if (status < 0)
        fprintf(stderr, "%s\n", pace_job_error(job));
    pace_job_free(job);
    fclose(log);
    free(ballast);
    free(ballast_gradient);
    return status < 0;
}

/* A program for either mode whose weights show what has been applied to them.
 *
 * Step s moves `rates[s]` by its learning rate, and each of its samples' `counts` by 1. Adam works
 * on the ballast, whose gradient is constant. Steps that count go to the log, with their staleness.
 */
#include <paceline.h>
#include <stdlib.h>
#include <string.h>

#include "mirror.h"
#include "script.h"

enum { RATES, COUNTS, BALLAST, FOUNDER, TENSORS, BATCH = 4 };

struct tensor {
    const char *name;
    pace_role role;
    uint64_t size;
    float *values, *gradient;
    struct mirror twin;
};

static struct tensor tensors[TENSORS];

static void add_tensor(pace_job *job, uint32_t segment, const char *name, pace_role role,
                       uint64_t size)
{
    static const char *const parts[] = {"model", "mean", "variance"};
    struct tensor *tensor = &tensors[segment];
    *tensor = (struct tensor){name, role, size, calloc(size, 3 * sizeof(float)),
                              calloc(size, sizeof(float))};
    if (segment == FOUNDER)
        tensor->values[0] = (float)(1 + pace_job_name(job)[strlen(pace_job_name(job)) - 1]);
    tensor->twin = mirror_new(tensor->values, size * sizeof(float));
    pace_parameter parameter = {sizeof parameter,
                                mirror_put(tensor->twin, tensor->values, size * sizeof(float)),
                                .group = segment};
    pace_segment_add(job, name, role, PACE_F32, 1, &size, NULL);
    for (uint64_t i = 0; i < (segment == BALLAST ? 3 : 1); i++) {
        char path[64];
        if (i > 0)
            parameter.moments[i - 1] = tensor->values + i * size;
        snprintf(path, sizeof path, "%s/%s", parts[i], name);
        pace_state_add_tensor(job, path, PACE_F32, 1, &size,
                              i == 0 ? parameter.values : parameter.moments[i - 1]);
    }
    if (!setting_is("UNBOUND", name))
        pace_parameter_set(job, segment, &parameter);
}

static void compute(pace_job *job, const pace_step *step, const pace_batch *batch)
{
    static const float ones[BATCH] = {1, 1, 1, 1};
    if (cue("POISON", step->number) || (cue("CRASH", step->number) && first_time("crashed")))
        abort();
    pace_backward(job, 1, batch->count);
    tensors[RATES].gradient[step->number] = 1;
    pace_add(job, RATES, tensors[RATES].gradient);
    tensors[RATES].gradient[step->number] = 0;
    pace_add(job, BALLAST, tensors[BALLAST].gradient);
    pace_add_rows(job, COUNTS, batch->count, batch->indices, ones);
}

static void update(pace_job *job, const pace_step *step, FILE *log)
{
    pace_optimizer optimizer = PACE_OPTIMIZER_INIT;
    pace_result result = PACE_RESULT_INIT;
    optimizer.maximize = true;
    optimizer.lr = pace_lr_polynomial(step->number, setting("DECAY_STEPS", 1000), 1, 0.25, 2);
    pace_optimizer_set(job, RATES, &optimizer);
    optimizer.lr = 1;
    pace_optimizer_set(job, COUNTS, &optimizer);
    optimizer.method = PACE_ADAM;
    pace_optimizer_set(job, BALLAST, &optimizer);
    if (pace_update(job) == PACE_OK && pace_step_result(job, &result) == PACE_OK && result.counted)
        fprintf(log, "%llu %llu %.17g\n", (unsigned long long)step->number,
                (unsigned long long)result.staleness, result.lr);
    fflush(log);
}

static void write_final(pace_job *job)
{
    FILE *file = open_final();
    for (struct tensor *tensor = tensors; tensor < tensors + TENSORS; tensor++) {
        mirror_get(tensor->twin, tensor->values, tensor->size * sizeof(float));
        bool is_ballast = tensor == &tensors[BALLAST];
        uint64_t stride = is_ballast ? tensor->size / 97 + 1 : 1;
        fprintf(file, "%c\"%s\": [", tensor == tensors ? '{' : ',', tensor->name);
        for (uint64_t i = 0; i < tensor->size; i += stride)
            fprintf(file, "%s%.9g", i == 0 ? "" : ",", tensor->values[i]);
        fputc(']', file);
        if (is_ballast)
            fprintf(file, ", \"variance\": %.9g", tensor->values[3 * tensor->size - 1]);
    }
    fprintf(file, ", \"leader\": %d}", pace_job_is_leader(job));
    fclose(file);
}

/* Whether this worker is to go from this step on. */
static bool is_due(const char *name, uint64_t number)
{
    for (uint64_t from = 0; from <= number; from++)
        if (cue(name, from))
            return true;
    return false;
}

static pace_status train(pace_job *job, FILE *log)
{
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        if (is_due("HOLD", step.number))
            hold();
        if (cue("QUIT_IN", step.number) || is_due("QUIT", step.number))
            return pace_job_depart(job);
        dawdle();
        while (pace_next_batch(job, &batch) == PACE_OK)
            compute(job, &step, &batch);
        if (!cue("SKIP", step.number))
            update(job, &step, log);
        if (cue("STOP", step.number))
            pace_job_pause(job);
        if (cue("END", step.number))
            pace_job_stop(job);
        if (is_due("BREAK_OFF", step.number)) {
            status = pace_job_leave(job, true);
            if (pace_job_is_leader(job))
                puts("leads after leaving");
            return status;
        }
        if (is_due("EXIT", step.number))
            return PACE_OK;
        if (is_due("EVALUATE", step.number) && first_time("evaluated")) {
            pace_job_leave(job, true);
            hold();
        }
    }
    if (status == PACE_END)
        write_final(job);
    return status;
}

int main(void)
{
    pace_options options = {sizeof options, setting("SAMPLES", 120), BATCH, 1,
                            .epochs = setting("EPOCHS", 4)};
    pace_job *job;
    pace_job_new(&options, &job);
    mirror_open(job, pace_gpu());
    add_tensor(job, RATES, "rates", PACE_GRADIENT, setting("DECAY_STEPS", 1000));
    add_tensor(job, COUNTS, "counts", PACE_SPARSE_GRADIENT, options.samples);
    add_tensor(job, BALLAST, "ballast", PACE_GRADIENT, setting("BALLAST", 1000));
    add_tensor(job, FOUNDER, "founder", PACE_CONSTANT, 1);
    for (uint64_t i = 0; i < tensors[BALLAST].size; i++)
        tensors[BALLAST].gradient[i] = 2;
    FILE *log = open_log();
    pace_status status = train(job, log);
    if (status < 0)
        fprintf(stderr, "%s\n", pace_job_error(job));
    fclose(log);
    pace_job_free(job);
    return status < 0;
}

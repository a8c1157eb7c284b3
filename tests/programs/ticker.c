/* Steps that do next to nothing, with figures that are known in advance: in the step that makes
 * N complete, the loss is 1/N, the learning rate is 0.25, and the metric "twice" is 2N. */
#include <paceline.h>
#include <signal.h>
#include <stdlib.h>

#include "script.h"

static void log_metrics(pace_job *job, uint64_t step)
{
    const char *odd_name = getenv("TEST_METRIC");
    pace_job_log(job, "twice", 2 * (double)(step + 1));
    if (odd_name != NULL)
        pace_job_log(job, odd_name, 7);
    for (uint64_t i = setting("MORE_METRICS", 0); i > 0; i--) {
        char name[32];
        snprintf(name, sizeof name, "more %u", (unsigned)i);
        pace_job_log(job, name, (double)i);
    }
}

static void misbehave(uint64_t step)
{
    hold_on_cue(step);
    if (cue("CRASH", step) && first_time("crashed"))
        raise(SIGKILL);
    if (cue("FAIL", step)) {
        fprintf(stderr, "%s\n", getenv("TEST_LAST_WORDS"));
        exit(5);
    }
}

int main(void)
{
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = options.batch_size = (uint32_t)setting("SLOTS", 4);
    options.micro_batch = 1;
    options.steps = setting("STEPS", 100000000);
    uint64_t size = setting("SIZE", 1);
    float *gradient = calloc(size, sizeof *gradient);
    double steps = 0;
    bool steered = !setting("UNSTEERED", 0);

    pace_job *job;
    pace_step step = PACE_STEP_INIT;
    pace_status status;
    pace_job_new(&options, &job);
    pace_segment_add(job, "gradient", PACE_GRADIENT, PACE_F32, 1, &size, NULL);
    pace_state_add_tensor(job, "model/steps", PACE_F64, 0, NULL, &steps);
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        for (pace_batch batch = PACE_BATCH_INIT; pace_next_batch(job, &batch) == PACE_OK;) {
            if (steered) {
                misbehave(step.number);
                dawdle();
            }
            pace_backward(job, 1 / (double)(step.number + 1), 1);
            pace_add(job, 0, gradient);
        }
        steps++;
        pace_job_set_lr(job, 0.25);
        log_metrics(job, step.number);
    }
    if (status < 0)
        fprintf(stderr, "%s\n", pace_job_error(job));
    pace_job_free(job);
    free(gradient);
    return status < 0;
}

/* A worker whose passes are a sleep, which is longer on rank 1.
 *
 *     sleeper STEPS BATCH_SIZE MICROSECONDS_FOR_A_SAMPLE SLOWNESS
 *
 * It prints how long its steps took, and fails unless the merged state has counted every sample. */
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { WEIGHTS = 16384 };

static float weights[WEIGHTS], gradient[WEIGHTS];
static double counted;

static double now_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static uint32_t declare(pace_job *job, const char *name, pace_role role, pace_dtype dtype,
                        uint64_t count, void *values)
{
    uint32_t segment;
    pace_segment_add(job, name, role, dtype, 1, &count, &segment);
    pace_state_add_tensor(job, name, dtype, 1, &count, values);
    pace_parameter_set(job, segment, &(pace_parameter){sizeof(pace_parameter), .values = values});
    return segment;
}

int main(int argc, char **argv)
{
    pace_options options = PACE_OPTIONS_INIT;
    const char *rank = getenv("RANK");
    if (argc != 5 || rank == NULL)
        return 2;
    options.steps = strtoull(argv[1], NULL, 10);
    options.batch_size = (uint32_t)strtoul(argv[2], NULL, 10);
    options.samples = options.steps * options.batch_size;
    options.merge_slots = true;
    unsigned long sample_us =
        strtoul(argv[3], NULL, 10) * (strtol(rank, NULL, 10) == 1 ? strtoul(argv[4], NULL, 10) : 1);

    pace_job *job;
    pace_optimizer sgd = PACE_OPTIMIZER_INIT;
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    double began = 0;
    pace_job_new(&options, &job);
    uint32_t trained = declare(job, "model/weights", PACE_GRADIENT, PACE_F32, WEIGHTS, weights);
    uint32_t counter = declare(job, "counted", PACE_TOTAL, PACE_F64, 1, &counted);
    pace_optimizer_set(job, 0, &sgd);
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        began = began == 0 ? now_seconds() : began;
        while (pace_next_batch(job, &batch) == PACE_OK) {
            usleep((useconds_t)(sample_us * batch.count));
            pace_backward(job, 1, batch.count);
            pace_add(job, trained, gradient);
            pace_add(job, counter, &(double){batch.count});
        }
        pace_update(job);
    }
    printf("took %f\n", now_seconds() - began);
    if (status < 0)
        fprintf(stderr, "%s\n", pace_job_error(job));
    pace_job_free(job);
    return status < 0 || counted != (double)options.samples;
}

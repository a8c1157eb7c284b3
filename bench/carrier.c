/* A worker with a large state, whose steps are a sleep until the job is stopped.
 *
 *     carrier MIB SLEEP_MS [copy]
 *
 * With "copy" it only prints how long plain copies of the state take. */
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { SLOTS = 64 };

static double time_copy(void *to, const void *from, size_t size)
{
    struct timespec began;
    struct timespec ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    memcpy(to, from, size);
    __asm__ volatile("" : : "r"(to) : "memory");
    clock_gettime(CLOCK_MONOTONIC, &ended);
    return (double)(ended.tv_sec - began.tv_sec) * 1e3 +
           (double)(ended.tv_nsec - began.tv_nsec) / 1e6;
}

/* Every element counts up from its index, and the first counts the steps. */
static bool train(int64_t *state, uint64_t count, useconds_t sleep_us)
{
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = options.batch_size = SLOTS;
    options.micro_batch = 1;
    options.steps = UINT32_MAX;
    pace_job *job;
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_result result = PACE_RESULT_INIT;
    pace_status status;
    bool right = true;
    pace_job_new(&options, &job);
    pace_state_add_tensor(job, "model/state", PACE_I64, 1, &count, state);
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        if (!step.replaying)
            usleep(sleep_us);
        while (pace_next_batch(job, &batch) == PACE_OK)
            pace_backward(job, 1, 1);
        pace_step_result(job, &result);
        right &= state[0]++ == (int64_t)step.number && (result.discarded || result.weight == SLOTS);
    }
    for (uint64_t i = 1; i < count; i++)
        right &= state[i] == (int64_t)i;
    if (status < 0 || !right)
        fprintf(stderr, "%s\n", right ? pace_job_error(job) : "the state is wrong");
    pace_job_free(job);
    return status >= 0 && right;
}

int main(int argc, char **argv)
{
    size_t size = argc < 3 ? 0 : strtoull(argv[1], NULL, 10) << 20;
    int64_t *state = size == 0 ? NULL : malloc(size);
    void *spare = state == NULL ? NULL : malloc(size);
    bool ok = spare != NULL;
    for (size_t i = 0; ok && i < size / sizeof *state; i++)
        state[i] = (int64_t)i;
    if (ok && argc > 3) {
        printf("%f ", time_copy(spare, state, size));
        printf("%f\n", time_copy(spare, state, size));
    } else if (ok) {
        ok = train(state, size / sizeof *state, 1000 * (useconds_t)strtoul(argv[2], NULL, 10));
    }
    free(spare);
    free(state);
    return !ok;
}

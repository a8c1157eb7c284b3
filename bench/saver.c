/* A worker with a large state and next to no work, which prints how long its steps take.
 *
 *     saver MIB STEPS SAVE_EVERY FOLDER
 *
 * Shortly before each save it waits for the file FOLDER/go-STEP, so that saves do not overlap. A
 * few steps earlier it times a plain copy of as many bytes as its share, as does its peer. */
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { TENSORS = 16, WORKERS = 2, STEP_MICROSECONDS = 10000, WAIT_AT = 8, COPY_AT = 5 };

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* Two finite floats, which cost more to check than integers do. */
static uint64_t pattern(uint64_t index)
{
    return ((index + 1) * 0x9e3779b97f4a7c15U & 0xbfffffffbfffffffU) | 0x3000000030000000U;
}

static void await_leave(const char *folder, uint64_t step)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/go-%llu", folder, (unsigned long long)step);
    while (access(path, F_OK) != 0)
        usleep(STEP_MICROSECONDS);
}

/* Into pages that it has touched before. */
static void time_copy(uint64_t *spare, const uint64_t *state, size_t size)
{
    double began = now();
    memcpy(spare, state, size);
    __asm__ volatile("" : : "r"(spare) : "memory");
    printf("copy 0 %.6f %.6f\n", began, now());
}

static void describe(pace_job *job, uint64_t *state, uint64_t count)
{
    for (uint64_t i = 0; i < TENSORS; i++) {
        char path[32];
        snprintf(path, sizeof path, "model/%llu", (unsigned long long)i);
        pace_state_add_tensor(job, path, PACE_F32, 1, &(uint64_t){2 * count / TENSORS},
                              state + count / TENSORS * i);
    }
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    size_t size = strtoull(argv[1], NULL, 10) << 20;
    uint64_t count = size / sizeof(uint64_t);
    uint64_t every = strtoull(argv[3], NULL, 10);
    uint64_t *state = malloc(size + size / WORKERS);
    if (state == NULL || every == 0)
        abort();
    memset(state, 1, size + (every > 1 ? size / WORKERS : 0));
    /* A run that saves every step only resumes, and must get its values from the checkpoint. */
    for (uint64_t i = 0; every > 1 && i < count; i++)
        state[i] = pattern(i);
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = 1000;
    options.batch_size = WORKERS;
    options.steps = strtoull(argv[2], NULL, 10);
    pace_job *job;
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    pace_job_new(&options, &job);
    describe(job, state, count);
    double began = now();
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        while (pace_next_batch(job, &batch) == PACE_OK)
            pace_backward(job, 1, 1);
        printf("step %llu %.6f %.6f\n", (unsigned long long)step.number, began, now());
        uint64_t left = every - step.number % every;
        if (left == WAIT_AT && fflush(stdout) == 0)
            await_leave(argv[4], step.number + left);
        if (left == COPY_AT)
            time_copy(state + count, state, size / WORKERS);
        usleep(STEP_MICROSECONDS);
        began = now();
    }
    printf("end 0 %.6f %.6f\n", began, now());
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < count; i++)
        wrong += state[i] != pattern(i);
    if (status != PACE_END || wrong > 0)
        fprintf(stderr, "%llu values are wrong. %s\n", (unsigned long long)wrong,
                pace_job_error(job));
    pace_job_free(job);
    free(state);
    return status != PACE_END || wrong > 0;
}

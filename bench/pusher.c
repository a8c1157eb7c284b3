/* A worker for async mode whose batch is a sleep. For each step it writes when that ended, and
 * how many bytes had crossed the loopback interface.
 *
 *     pusher STEPS SLEEP_US SLOW_RANK TABLE_ROWS
 *
 * The slow rank sleeps five times as long. Each step updates a dense layer and some of the table's
 * rows, with Adagrad. */
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { DENSE = 16384, WIDTH = 64, TOUCHED = 512, SLOWNESS = 5 };

static float gradient[TOUCHED * WIDTH];

static void add_tensor(pace_job *job, uint32_t segment, pace_role role, uint64_t rows)
{
    const char *name = segment == 0 ? "dense" : "table";
    const uint64_t shape[] = {rows, WIDTH};
    char sum[16];
    pace_parameter parameter = {sizeof parameter,
                                calloc(rows, WIDTH * sizeof(float)),
                                {calloc(rows, WIDTH * sizeof(float))}};
    snprintf(sum, sizeof sum, "%s sum", name);
    pace_segment_add(job, name, role, PACE_F32, 2, shape, NULL);
    pace_state_add_tensor(job, name, PACE_F32, 2, shape, parameter.values);
    pace_state_add_tensor(job, sum, PACE_F32, 2, shape, parameter.moments[0]);
    pace_parameter_set(job, segment, &parameter);
}

static double seconds_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static unsigned long long loopback_bytes(void)
{
    char line[256];
    const char *counts = NULL;
    FILE *file = fopen("/proc/net/dev", "r");
    while (counts == NULL && file != NULL && fgets(line, sizeof line, file) != NULL)
        counts = strstr(line, " lo:");
    if (file != NULL)
        fclose(file);
    return counts == NULL ? 0 : strtoull(counts + strlen(" lo:"), NULL, 10);
}

int main(int argc, char **argv)
{
    const char *rank = getenv("PACELINE_RANK");
    if (argc != 5 || rank == NULL) {
        fputs("usage: paceline run -- pusher STEPS SLEEP_US SLOW_RANK TABLE_ROWS\n", stderr);
        return 2;
    }
    bool slow = strtol(rank, NULL, 10) == strtol(argv[3], NULL, 10);
    useconds_t sleep_us = (useconds_t)strtoul(argv[2], NULL, 10) * (slow ? SLOWNESS : 1);
    pace_options options = {
        sizeof options, strtoull(argv[4], NULL, 10),          TOUCHED,
        TOUCHED,        .steps = strtoull(argv[1], NULL, 10), .drop_last = true};
    pace_optimizer adagrad = {sizeof adagrad, PACE_ADAGRAD, .lr = 0.1, .epsilon = 1e-8};
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_result result = PACE_RESULT_INIT;
    pace_status status;
    pace_job *job;
    for (size_t i = 0; i < sizeof gradient / sizeof *gradient; i++)
        gradient[i] = 1;
    pace_job_new(&options, &job);
    add_tensor(job, 0, PACE_GRADIENT, DENSE / WIDTH);
    add_tensor(job, 1, PACE_SPARSE_GRADIENT, options.samples);
    pace_optimizer_set(job, 0, &adagrad);
    while ((status = pace_next_step(job, &step)) == PACE_OK) {
        while (pace_next_batch(job, &batch) == PACE_OK) {
            if (sleep_us > 0)
                usleep(sleep_us);
            pace_backward(job, 1, batch.count);
            pace_add(job, 0, gradient);
            pace_add_rows(job, 1, batch.count, batch.indices, gradient);
        }
        if (pace_update(job) == PACE_OK && pace_step_result(job, &result) == PACE_OK &&
            result.counted)
            printf("commit %.6f %s %llu\n", seconds_now(), rank, loopback_bytes());
    }
    if (status < 0)
        fprintf(stderr, "%s\n", pace_job_error(job));
    pace_job_free(job);
    return status < 0;
}

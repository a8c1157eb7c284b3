/* Link a trainer with this and --wrap=pace_next_step, and each worker writes the CLOCK_MONOTONIC
 * time of every step that it completes to $STEP_CLOCKS/WORKER@PID, one a line. */
#include <limits.h>
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

pace_status __real_pace_next_step(pace_job *job, pace_step *step);

static FILE *open_clock(void)
{
    /* Holds a whole run, so that no step waits for the disk. */
    static char buffer[1 << 22];
    char path[PATH_MAX];
    const char *folder = getenv("STEP_CLOCKS");
    const char *worker = getenv("PACELINE_WORKER");
    snprintf(path, sizeof path, "%s/%s@%d", folder == NULL ? "." : folder,
             worker == NULL ? "solo" : worker, getpid());
    FILE *file = fopen(path, "we");
    if (file == NULL) {
        perror(path);
        exit(1);
    }
    setvbuf(file, buffer, _IOFBF, sizeof buffer);
    return file;
}

pace_status __wrap_pace_next_step(pace_job *job, pace_step *step)
{
    static FILE *file;
    static uint64_t furthest;
    if (file == NULL)
        file = open_clock();
    pace_status status = __real_pace_next_step(job, step);
    /* A step that is discarded or done again is no progress. */
    if (status == PACE_OK && step->number > furthest) {
        struct timespec now;
        clock_gettime(CLOCK_MONOTONIC, &now);
        fprintf(file, "%lld.%09ld\n", (long long)now.tv_sec, now.tv_nsec);
        furthest = step->number;
    }
    return status;
}

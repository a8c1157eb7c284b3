/* The program's own metrics. Those of a step travel with its next message to the broker. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "worker/api/job.h"

struct logbook {
    struct metric items[MAX_METRICS];
    char names[MAX_METRICS][MAX_METRIC_NAME + 1];
    uint32_t count;
};

void job_queue_metrics(pace_job *job)
{
    struct logbook *logbook = job->logbook;
    if (logbook == NULL || logbook->count == 0)
        return;
    loop_tell(&job->loop,
              (struct message){MSG_METRICS, .metrics = {logbook->items, logbook->count}});
    logbook->count = 0;
}

pace_status pace_job_log(pace_job *job, const char *name, double value)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (!metric_name_is_valid(name))
        return JOB_FAIL(job, PACE_INVALID, "a metric's name must be 1 to %d bytes of UTF-8",
                        MAX_METRIC_NAME);
    const struct loop *loop = &job->loop;
    bool in_step = loop->phase != PHASE_BETWEEN && loop->end == NULL && !loop->away;
    if (!broker_client_has_broker() || !isfinite(value) ||
        (in_step && (loop->replaying || loop_step_is_discarded(loop))))
        return PACE_OK;
    if (job->logbook == NULL && (job->logbook = calloc(1, sizeof *job->logbook)) == NULL)
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while logging a metric");
    struct logbook *logbook = job->logbook;
    /* Before the loop there is nobody to send to, so further values are dropped. */
    if (logbook->count == MAX_METRICS && !job->started)
        return PACE_OK;
    if (logbook->count == MAX_METRICS && (status = job_send(job, true)) != PACE_OK)
        return status;
    snprintf(logbook->names[logbook->count], sizeof logbook->names[0], "%s", name);
    logbook->items[logbook->count] =
        (struct metric){logbook->names[logbook->count],
                        in_step ? loop_step(loop) + 1 : progress_step(&loop->progress), value};
    logbook->count++;
    return in_step || !job->started ? PACE_OK : job_send(job, true);
}

/* The job's description: what the program states, and its arguments. */
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "worker/api/job.h"
#include "worker/io/arguments.h"

pace_status pace_job_describe(pace_job *job, pace_topic topic, const char *name, const char *value)
{
    pace_status status = job_check(job);
    if (status != PACE_OK)
        return status;
    if (job->started)
        return JOB_FAIL(job, PACE_INVALID, "describe the job before the first step");
    if ((unsigned)topic > PACE_DATA || !text_is_set(name) || value == NULL || !text_is_utf8(name) ||
        !text_is_utf8(value))
        return JOB_FAIL(job, PACE_INVALID,
                        "an entry of a description needs a topic, a name and a value, in UTF-8");
    struct description *description = &job->description;
    job->described_bytes += strlen(name) + strlen(value);
    if (description->settings_count == MAX_SETTINGS || job->described_bytes > MAX_SETTINGS_BYTES)
        return JOB_FAIL(job, PACE_INVALID,
                        "the description has over %d entries or %d bytes; describe less, or use "
                        "digests",
                        MAX_SETTINGS, MAX_SETTINGS_BYTES);
    if (!description_add(description, (struct setting){(enum topic)topic, name, value}, job->arena))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while describing the job");
    return PACE_OK;
}

pace_status job_finish_description(pace_job *job)
{
    struct description *description = &job->description;
    description->steps = job->spec.total_steps;
    if (broker_client_has_broker() && !arguments_describe_own(description, job->arena))
        return JOB_FAIL(job, PACE_NO_MEMORY, "out of memory while describing the job");
    if (description->settings_count > 0)
        qsort(description->settings, description->settings_count, sizeof *description->settings,
              settings_compare);
    return description_check(description, &job->error) ? PACE_OK : job_settle(job, PACE_INVALID);
}

/* job.h: what the files behind the public job calls share. */
#ifndef PACE_JOB_H
#define PACE_JOB_H

#include "worker/solo.h"
#include "worker/uplink.h"

struct pace_job {
    pace_options options;
    struct spec spec;
    struct arena *arena; /* For the spec's names and shapes. */
    const char *name;
    struct state state;
    struct loop loop;
    struct uplink uplink;
    struct solo solo;
    uint64_t *indices;
    bool started;
    bool in_batch;
    pace_status asked; /* PACE_SAVE_STATE or PACE_LOAD_STATE while the caller is doing that. */
    uint64_t trim_at_ms;
    pace_status failure;
    struct error error;
};

/* PACE_OK if the job can be used. */
pace_status job_check(pace_job *job);

/* Makes `status`, which `job->error` describes, the answer to every later call. */
pace_status job_settle(pace_job *job, pace_status status);

#define JOB_FAIL(job, status, ...) (error_set(&(job)->error, __VA_ARGS__), job_settle(job, status))

/* Copy between our struct and the caller's, which starts with its size and may be from another
 * version. Fields that only one side knows must be zero. */
pace_status job_take_struct(pace_job *job, void *ours, size_t size, const void *theirs);
pace_status job_give_struct(pace_job *job, const void *ours, size_t size, void *theirs);

#endif

/* The model's memory is really the host's, so its job stays on the CPU. */
#include <paceline.h>

pace_status __wrap_pace_job_set_gpu(pace_job *job, int gpu)
{
    (void)gpu;
    return pace_job_error(job)[0] == '\0' ? PACE_OK : PACE_FAILED;
}

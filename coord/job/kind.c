#include "coord/job/kind.h"

static const struct job_kind sync_steps = {.lockstep = true, .ordered_steps = true};
static const struct job_kind local_steps = {.lockstep = true};
static const struct job_kind parameter_servers = {
    .async = true, .state_on_servers = true, .commit_window = COMMIT_WINDOW};

const struct job_kind *kind_of_job(const struct coord *coord)
{
    bool async = coord->job.spec_digest != 0 ? coord->job.record.spec.async : coord->options.async;
    return async ? &parameter_servers : kind_local_steps(coord) > 0 ? &local_steps : &sync_steps;
}

uint32_t kind_local_steps(const struct coord *coord)
{
    return coord->job.spec_digest != 0 ? coord->job.record.spec.local_steps
                                       : coord->options.local_steps;
}

bool kind_is_exact(const struct coord *coord)
{
    return coord->options.exact && kind_local_steps(coord) == 0 &&
           !(coord->job.spec_digest != 0 && coord->job.record.spec.merges);
}

bool kind_has_fixed_ranks(const struct coord *coord)
{
    return coord->membership.generation.fixed && coord->job.spec_digest == 0;
}

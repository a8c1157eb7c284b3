#include "coord/job/resume.h"

#include "common/util/assert.h"

uint64_t resume_pending_step(const struct coord *coord)
{
    return coord->options.resume_from == coord->job.record.resumed_from
               ? 0
               : coord->options.resume_from;
}

bool resume_is_possible(const struct coord *coord, const struct spec *job, const struct spec *spec,
                        uint64_t step, struct error *error)
{
    if (resume_pending_step(coord) != 0)
        step = min_u64(step, coord->options.resume_from);
    if (!spec_matches(job, spec, error))
        return FAIL(
            error, "%s; resume with the job's own settings, or start anew with another --dir%s",
            error->text, coord->job.record.shared_dir == NULL ? "" : " and " SHARED_DIR_NAME);
    return spec->total_steps >= step ||
           FAIL(error,
                "it has %" PRIu64 " steps, but the job has done %" PRIu64
                "; ask for more, or start anew with another --dir",
                spec->total_steps, step);
}

void resume_begin(struct coord *coord, uint64_t step)
{
    ASSERT(step != 0 && !coord->job.started);
    coord->job.resume_from = step;
}

void resume_complete(struct coord *coord)
{
    ASSERT(coord->job.resume_from != 0);
    coord->job.record.resumed_from = coord->job.resume_from;
    coord->job.resume_from = coord->job.furthest_head = coord->job.furthest_applied = 0;
}

void resume_on_manifest(struct coord *coord, const struct manifest_info *manifest)
{
    if (manifest->resumed_from == coord->options.resume_from)
        coord->job.record.resumed_from = manifest->resumed_from;
}

#include "coord/job/resume.h"

#include <stdlib.h>

#include "common/util/assert.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/record.h"

enum { LISTED_BYTES = 2400 };

uint64_t resume_pending_step(const struct coord *coord)
{
    return coord->options.resume_from == coord->job.record.resumed_from
               ? 0
               : coord->options.resume_from;
}

/* A released job has no description. A fork that has saved nothing of its own may become any job.
 */
static struct differences find_changes(const struct earlier_job *earlier,
                                       const struct applicant *applicant)
{
    if (earlier->description.steps == 0 || earlier->step == earlier->origin.step)
        return (struct differences){0};
    struct differences changes = differences_find(&earlier->description, &applicant->description);
    differences_drop_allowed(&changes, &earlier->spec, &applicant->spec);
    return changes;
}

static const char *other_folders(const struct coord *coord)
{
    return coord->job.record.shared_dir == NULL ? "another --dir"
                                                : "another --dir and " SHARED_DIR_NAME;
}

/* No flag can make a checkpoint fit other gradients, or its step mean other samples. */
static bool state_fits(const struct coord *coord, const struct earlier_job *earlier,
                       const struct spec *spec, struct report *why_not)
{
    struct error error;
    if (spec_has_same_steps(&earlier->spec, spec, &error) &&
        spec_has_same_gradients(&earlier->spec, spec, &error))
        return true;
    report_add(why_not,
               "%s; resume with the job's own settings, or start anew with %s. Neither "
               "--accept-changes nor "
               "--init-from can change that; to keep only the weights, load what `paceline "
               "checkpoint export` writes",
               error.text, other_folders(coord));
    return false;
}

bool resume_is_possible(const struct coord *coord, const struct earlier_job *earlier,
                        const struct applicant *applicant, struct report *why_not)
{
    const struct spec *spec = &applicant->spec;
    uint64_t step = earlier->step;
    why_not->text[0] = '\0';
    if (resume_pending_step(coord) != 0)
        step = min_u64(step, coord->options.resume_from);
    if (!state_fits(coord, earlier, spec, why_not))
        return false;
    if (spec->total_steps < step) {
        report_add(why_not,
                   "it has %" PRIu64 " steps, but the job has done %" PRIu64
                   "; ask for more, or start anew with another --dir",
                   spec->total_steps, step);
        return false;
    }
    if (coord->options.accept_changes)
        return true;
    struct differences changes = find_changes(earlier, applicant);
    bool changes_bits = coord->options.exact && spec->micro_batch != earlier->spec.micro_batch &&
                        !earlier->spec.merges && earlier->step != earlier->origin.step;
    if (changes_bits)
        report_add(why_not, "micro_batch is %u, but the job's is %u, which matters with --exact%s",
                   spec->micro_batch, earlier->spec.micro_batch,
                   changes.items_count > 0 ? "; " : "");
    differences_list(&changes, "the job's", LISTED_BYTES, why_not);
    report_add(why_not,
               ". For a new job, start anew with %s, and add --init-from to begin from this job's "
               "checkpoint. To "
               "go on with this job all the same, give --accept-changes",
               other_folders(coord));
    free(changes.items);
    return changes.items_count == 0 && !changes_bits;
}

/* A job that began with the default slots keeps them as its passes. */
static struct passes passes_after(const struct earlier_job *earlier, const struct spec *spec)
{
    uint32_t was = earlier->spec.micro_batch;
    if (!spec->merges || earlier->step == earlier->origin.step)
        return (struct passes){0};
    if (earlier->spec.merges)
        return earlier->passes;
    if (was != divide_up(spec->batch_size, DEFAULT_SLOTS))
        return (struct passes){0};
    return (struct passes){was / spec->micro_batch, true};
}

void resume_take_over(struct coord *coord, const struct earlier_job *earlier,
                      const struct applicant *applicant)
{
    struct differences changes = find_changes(earlier, applicant);
    struct report report = {""};
    bool accepts = coord->options.accept_changes;
    uint64_t length = max_u64(earlier->spec.total_steps, earlier->description.steps);
    struct spec before = {.total_steps = length, .epochs = earlier->spec.epochs};
    bool goes_on = accepts || spec_is_longer(&applicant->spec, &before);
    coord->job.is_extended = goes_on;
    differences_list(&changes, "the job's", LISTED_BYTES, &report);
    if (accepts && earlier->early_end.step == earlier->step)
        report_add(&report, "%sthe job had ended, and goes on",
                   changes.items_count > 0 ? "; " : "");
    if (accepts && report.text[0] != '\0')
        events_emit(coord, EVENT_CHANGES_ACCEPTED, NULL, NULL, "--accept-changes: %s", report.text);
    free(changes.items);
    struct description marked = description_with_marks(
        &applicant->description, accepts ? &(struct description){0} : &earlier->description);
    /* A shorter start must not make the job's own length count as a longer one. */
    if (!goes_on && earlier->early_end.step == earlier->step)
        marked.steps = length;
    record_set_early_end(coord, goes_on ? (struct early_end){NOT_ENDED} : earlier->early_end);
    record_set_origin(coord, earlier->origin);
    record_set_passes(coord, passes_after(earlier, &applicant->spec));
    record_set_description(coord, &marked);
    free(marked.settings);
}

bool resume_accepts_changes(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    return coord->options.accept_changes ||
           (newest != NULL && newest->id.state.step == coord->job.record.origin.step);
}

void resume_on_exit_save(struct coord *coord, struct early_end end)
{
    if (end.cause != NOT_ENDED && !coord->job.is_extended)
        record_set_early_end(coord, end);
}

bool resume_has_ended(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    const struct early_end *end = &coord->job.record.early_end;
    return end->cause != NOT_ENDED && newest != NULL && newest->id.state.step == end->step;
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

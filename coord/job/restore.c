#include "coord/job/restore.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/record.h"
#include "coord/job/runs.h"

static void remember_former(struct coord *coord, const struct record *record)
{
    if (record->checkpoints_count == 0)
        return;
    coord->job.former = (struct former_record){or_abort(arena_new()), *record};
    if (!schema_own(&record_schema, &coord->job.former.record, coord->job.former.arena))
        out_of_memory();
}

void restore_from_record(struct coord *coord, const struct record *record, const char *shared_dir,
                         bool new_run)
{
    coord->job.redoing_from = NEVER;
    coord->job.progress = (struct progress){.loss = NAN, .lr = NAN};
    coord->job.record = (struct record){
        .job_id = record->job_id,
        .run_id = record->run_id == 0 ? record->job_id : record->run_id,
        .previous_runs = coord->job.previous_runs,
        .shared_dir = shared_dir,
        .one_machine = coord->options.one_machine,
        .plan = record->plan,
        .resumed_from =
            coord->options.resume_from == record->resumed_from ? record->resumed_from : 0,
        .corrupt_from = record->corrupt_from,
        .corrupt = record->corrupt,
        .checked_at = record->checked_at,
        .rounds_alike = record->rounds_alike,
        .redo_from = new_run ? 0 : record->redo_from,
        .early_end = record->early_end,
        .first_map = record->first_map,
        .last_evicted_map = record->last_evicted_map};
    if (record->checkpoints_count > 0 || record->members_count > 0)
        coord->job.record.passes = record->passes;
    remember_former(coord, record);
    coord->job.record.lineage.starts = coord->job.starts;
    EACH (start, &record->lineage, starts)
        if (coord->job.record.lineage.starts_count < LINEAGE_MAX)
            coord->job.starts[coord->job.record.lineage.starts_count++] = *start;
    EACH (checkpoint, record, checkpoints) {
        checkpoints_append(coord, checkpoint);
        coord->job.head = checkpoint->id.state.step;
    }
    EACH (run_id, record, previous_runs)
        runs_remember(coord, *run_id);
    record_adopt_spec(coord, &record->spec);
    struct error error;
    if (description_check(&record->description, &error))
        record_set_description(coord, &record->description);
    record_set_origin(coord, record->origin);
    if (!new_run)
        record_set_ending(coord, record->ending);
    if (text_is_set(record->shared_dir) && shared_dir == NULL)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "the last run had " SHARED_DIR_NAME
                    " %s, and this one has none, so that copy falls behind",
                    record->shared_dir);
}

void restore_threads(struct coord *coord, const struct record *record)
{
    uint32_t wanted = (uint32_t)max_u64(coord->options.threads, 1);
    bool begun = record->checkpoints_count > 0 || record->members_count > 0;
    coord->job.record.threads = begun ? record->threads : 0;
    if (!coord->options.exact)
        return;
    if (coord->job.record.threads == 0 && record->checkpoints_count > 0)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "this job has run without --exact, so only its steps from here on are exact");
    if (coord->job.record.threads == 0)
        coord->job.record.threads = wanted;
    if (coord->options.threads != 0 && coord->job.record.threads != wanted)
        events_emit(
            coord, EVENT_WARNING, NULL, NULL,
            "workers keep the %u thread%s that this exact job began with, not OMP_NUM_THREADS=%u",
            coord->job.record.threads, plural(coord->job.record.threads), wanted);
}

void restore_job_id(struct coord *coord, uint64_t job_id)
{
    ASSERT(!coord->job.started && coord->job.record.checkpoints_count == 0);
    coord->job.record.job_id = job_id;
    coord->job.record.spec = (struct spec){0};
    coord->job.record.description = (struct description){0};
    coord->job.spec_digest = 0;
    record_revise(coord);
}

static void take_lineage(struct coord *coord, const struct plan *plan)
{
    struct record *record = &coord->job.record;
    record->lineage.starts_count = (uint32_t)min_u64(plan->lineage.starts_count, LINEAGE_MAX);
    memcpy(coord->job.starts, plan->lineage.starts,
           record->lineage.starts_count * sizeof *coord->job.starts);
    record->corrupt_from = 0;
    for (uint32_t i = record->checkpoints_count; i > 0; i--) {
        struct state_version state = record->checkpoints[i - 1].id.state;
        uint32_t valid_plan = lineage_at(&record->lineage, state.step).plan;
        if (valid_plan != 0 && valid_plan != state.plan)
            checkpoints_drop(coord, &record->checkpoints[i - 1]);
    }
    coord->job.head = plan->base.step;
    /* A node whose workers are all starting again does not know the spec. */
    coord->job.started |= record->spec.total_steps != 0;
}

void restore_from_running_job(struct coord *coord, const struct running_job *job)
{
    struct record *record = &coord->job.record;
    const struct plan *plan = &job->plan;
    if (same_job(record->run_id, plan->run_id))
        runs_remember(coord, record->run_id);
    else
        record->previous_runs_count = 0;
    EACH (run_id, &job->keep, previous_runs)
        runs_remember(coord, *run_id);
    record->run_id = plan->run_id;
    record->resumed_from = job->resumed_from;
    record_set_origin(coord, job->origin);
    if (job->keep.corrupt.plan > record->corrupt.plan)
        record->corrupt = job->keep.corrupt;
    if (job->threads != 0)
        record->threads = job->threads;
    if (plan->passes.largest != 0)
        record->passes = plan->passes;
    if (plan->base.plan != 0)
        take_lineage(coord, plan);
}

void restore_free_job(struct coord *coord)
{
    checkpoints_clear(coord);
    arena_free(coord->job.former.arena);
    arena_free(coord->job.spec_arena);
    arena_free(coord->job.description_arena);
    free(coord->job.origin_place);
    free(coord->job.ending_reason);
    free(coord->job.reason);
    free(coord->job.first_error);
    free(coord->job.failure_after_stop);
}

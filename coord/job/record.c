#include "coord/job/record.h"

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/job/events.h"

uint64_t record_revise(struct coord *coord)
{
    return ++coord->job.record.revision;
}

uint32_t record_last_plan_with_base(const struct coord *coord)
{
    return lineage_at(&coord->job.record.lineage, NEVER).plan;
}

uint64_t record_last_base_step(const struct coord *coord)
{
    const struct lineage *lineage = &coord->job.record.lineage;
    return lineage->starts_count == 0 ? 0 : lineage->starts[lineage->starts_count - 1].step - 1;
}

void record_adopt_spec(struct coord *coord, const struct spec *spec)
{
    struct arena *arena = or_abort(arena_new());
    coord->job.record.spec = *spec;
    if (!schema_own(&spec_schema, &coord->job.record.spec, arena))
        out_of_memory();
    arena_free(coord->job.spec_arena);
    coord->job.spec_arena = arena;
}

void record_set_description(struct coord *coord, const struct description *description)
{
    struct arena *arena = or_abort(arena_new());
    coord->job.record.description = *description;
    if (!schema_own(&description_schema, &coord->job.record.description, arena))
        out_of_memory();
    arena_free(coord->job.description_arena);
    coord->job.description_arena = arena;
    record_revise(coord);
}

void record_set_origin(struct coord *coord, struct origin origin)
{
    xreplace(&coord->job.origin_place, "%s", origin.place == NULL ? "" : origin.place);
    coord->job.record.origin = (struct origin){coord->job.origin_place, origin.step};
    record_revise(coord);
}

void record_set_early_end(struct coord *coord, struct early_end end)
{
    if (end.cause != coord->job.record.early_end.cause ||
        end.step != coord->job.record.early_end.step)
        record_revise(coord);
    coord->job.record.early_end = end;
}

void record_set_passes(struct coord *coord, struct passes passes)
{
    coord->job.record.passes = passes;
    record_revise(coord);
}

void record_set_ending(struct coord *coord, struct decided_end ending)
{
    xreplace(&coord->job.ending_reason, "%s", ending.reason == NULL ? "" : ending.reason);
    ending.reason = coord->job.ending_reason;
    coord->job.record.ending = ending;
}

void record_settle_spec(struct coord *coord)
{
    coord->job.spec_digest = codec_digest(&spec_schema, &coord->job.record.spec);
    if (coord->options.exact && coord->job.record.spec.merges)
        events_emit(
            coord, EVENT_WARNING, NULL, NULL,
            "--exact has no effect, since the running workers began without it; stop the job, "
            "and start it again");
    record_revise(coord);
}

uint64_t record_draw_plan(struct coord *coord)
{
    coord->job.record.plan++;
    return record_revise(coord);
}

void record_raise_plan(struct coord *coord, uint32_t plan)
{
    coord->job.record.plan = (uint32_t)max_u64(coord->job.record.plan, min_u64(plan, INT32_MAX));
}

void record_skip_plans(struct coord *coord, uint32_t plan, uint32_t margin)
{
    coord->job.record.plan =
        (uint32_t)min_u64(max_u64(coord->job.record.plan, plan) + margin, INT32_MAX);
    record_revise(coord);
}

void record_branch_lineage(struct coord *coord, const struct plan *plan)
{
    ASSERT(plan->base.plan != 0);
    lineage_branch(&coord->job.record.lineage, plan->base, plan->number);
}

void record_forget_lineage(struct coord *coord)
{
    coord->job.record.lineage.starts_count = 0;
}

void record_set_checked_at(struct coord *coord, uint64_t step)
{
    coord->job.record.checked_at = step;
}

void record_set_rounds_alike(struct coord *coord, bool alike)
{
    if (coord->job.record.rounds_alike != alike)
        record_revise(coord);
    coord->job.record.rounds_alike = alike;
}

void record_distrust_from(struct coord *coord, uint64_t step)
{
    coord->job.record.corrupt = (struct state_version){step, record_last_plan_with_base(coord)};
    coord->job.record.redo_from = step;
    record_revise(coord);
}

void record_set_corrupt_from(struct coord *coord, uint64_t step)
{
    coord->job.record.corrupt_from = step;
}

/* A sound checkpoint may have been committed since the corruption was found. Going back to it does
 * no step again. */
void record_roll_back_to(struct coord *coord, uint64_t step)
{
    coord->job.record.redo_from = max_u64(coord->job.record.redo_from, step + 1);
    record_clear_corrupt_from(coord);
}

void record_clear_corrupt_from(struct coord *coord)
{
    coord->job.record.corrupt_from = 0;
}

void record_drop_oldest_map(struct coord *coord)
{
    coord->job.record.first_map++;
}

void record_note_evicted_map(struct coord *coord, struct map_key key)
{
    if (map_keys_compare(key, coord->job.record.last_evicted_map) > 0)
        coord->job.record.last_evicted_map = key;
}

void record_forget_maps(struct coord *coord, uint64_t count)
{
    coord->job.record.first_map += count;
    coord->job.record.last_evicted_map = (struct map_key){0};
}

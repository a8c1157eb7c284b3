#include "coord/plan/planner.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/schedule.h"
#include "coord/checkpoint/shared_dir.h"
#include "coord/job/kind.h"
#include "coord/job/progress.h"
#include "coord/job/record.h"
#include "coord/job/resume.h"
#include "coord/plan/candidates.h"
#include "coord/plan/mode.h"
#include "coord/plan/slots.h"

/* A worker that comes late to the end must not do the leader's work a second time. */
static bool has_had_last_leader(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (worker->led)
                return true;
    return false;
}

static void name_source(const struct coord *coord, const struct checkpoint *checkpoint,
                        struct source *source, struct arena *arena)
{
    source->id = checkpoint->id;
    source->shares = or_abort(arena_alloc(arena, checkpoint->files_count, sizeof *source->shares));
    source->shares_count = checkpoint->files_count;
    for (uint32_t share = 0; share < source->shares_count; share++)
        source->shares[share] = (struct source_share){
            checkpoint->files[share], copy_index_holder(coord, checkpoint, share, 0),
            shared_dir_is_bucket(coord) && copy_index_is_only_shared(coord, checkpoint, share)};
}

static uint64_t choose_stop(const struct coord *coord, struct recovery_point base,
                            const struct plan *plan)
{
    const struct owned_plan *before = &coord->change.current;
    uint64_t stop_at = max_u64(progress_total_steps(coord), base.version.step);
    if (coord->streams.exhausted || coord->streams.lack_rank ||
        (resume_has_ended(coord) && base.version.step == coord->job.record.early_end.step))
        return base.version.step;
    if (base.pause != NO_PAUSE)
        return mode_of_job(coord)->choose_stop(coord, base, plan);
    if (coord->job.stopping)
        stop_at = min_u64(stop_at, mode_of_job(coord)->choose_stop(coord, base, plan));
    /* A further change of plan does not put off a stop. */
    if (before->plan.stopping && before->plan.base.plan != 0 && before->pause == NO_PAUSE)
        stop_at = min_u64(stop_at, max_u64(before->plan.stop_at, base.version.step));
    return stop_at;
}

/* In async mode one worker computes all of a step. */
static void settle_passes(struct coord *coord, struct plan *plan)
{
    const struct spec *spec = &coord->job.record.spec;
    uint32_t workers = spec->async ? 1 : plan->holders;
    if (!spec->merges || plan->passes.largest != 0 || workers == 0)
        return;
    plan->passes = (struct passes){(uint32_t)divide_up(spec_slots(spec), workers)};
    plan->passes.fixed = plan->passes.largest == 2 && slots_come_in_pairs(spec);
    record_set_passes(coord, plan->passes);
}

void planner_fill(struct coord *coord, struct recovery_point base, struct plan *plan,
                  struct arena *arena)
{
    plan->base = base.version;
    plan->run_id = coord->job.record.run_id;
    plan->save_at = NEVER;
    plan->exact = kind_is_exact(coord) && !coord->job.record.spec.stream;
    plan->passes = coord->job.record.passes;
    plan->stopping = coord->job.stopping;
    plan->accepts_changes = resume_accepts_changes(coord);
    plan->asked_stop_at = coord->job.stop_at;
    plan->stop_is_final = coord->job.stop_is_final;
    plan->outcome = coord->job.outcome;
    plan->reason = coord->job.reason;
    if (base.checkpoint != NULL)
        name_source(coord, base.checkpoint, &plan->source, arena);
    struct candidates candidates = candidates_list(coord, base, plan, arena);
    if (job_has_ended(coord->job.outcome) && !has_had_last_leader(coord))
        candidates_choose_leader(&candidates, false);
    if (!job_has_ended(coord->job.outcome) && coord->job.started) {
        bool save_lost = mode_of_job(coord)->fill_plan(coord, base, &candidates, plan, arena);
        settle_passes(coord, plan);
        plan->stop_at = choose_stop(coord, base, plan);
        schedule_fill(coord, plan, save_lost);
    }
    free(candidates.items);
}

#include "coord/job/progress.h"

#include "common/util/assert.h"
#include "coord/job/checkpoints.h"
#include "coord/job/record.h"

struct progress_news progress_on_heartbeat(struct coord *coord, const struct heartbeat *heartbeat)
{
    EACH (worker, heartbeat, workers)
        if (worker->admitted && worker->length != 0 && coord->job.record.spec.shards > 0)
            coord->job.length = worker->length;
    if (heartbeat->plan == 0 || heartbeat->plan != record_last_plan_with_base(coord))
        return (struct progress_news){0};
    struct progress_news news = {.is_current = true,
                                 .head_moved = heartbeat->head > coord->job.head,
                                 .has_loss = progress_step(&heartbeat->progress) >
                                             progress_step(&coord->job.progress)};
    uint64_t steps = progress_steps(coord);
    coord->job.has_stepped |= heartbeat->head > checkpoints_saved_step(coord);
    if (news.head_moved)
        coord->job.head = heartbeat->head;
    if (news.has_loss)
        coord->job.progress = heartbeat->progress;
    news.has_more_steps = progress_steps(coord) > steps;
    return news;
}

uint64_t progress_steps(const struct coord *coord)
{
    const struct progress *progress = &coord->job.progress;
    return max_u64(coord->job.head, progress->ahead > 0 ? progress_step(progress) : 0);
}

uint64_t progress_total_steps(const struct coord *coord)
{
    uint64_t total = coord->job.record.spec.total_steps;
    return coord->job.length == 0 ? total : min_u64(total, coord->job.length);
}

void progress_track_furthest(struct coord *coord)
{
    struct record *record = &coord->job.record;
    if (record->redo_from != 0 && record->corrupt_from == 0 &&
        coord->change.phase == PHASE_STEADY && coord->change.current.plan.number != 0 &&
        coord->job.head >= record->redo_from) {
        record->redo_from = 0;
        record_revise(coord);
    }
    /* The loss of the steps that were given up has been reported, so a later stop does not count
     * them again. */
    if (coord->job.head > coord->job.redoing_from) {
        coord->job.furthest_head = coord->job.furthest_applied = 0;
        coord->job.redoing_from = NEVER;
    }
    coord->job.furthest_head = max_u64(coord->job.furthest_head, coord->job.head);
    coord->job.furthest_applied =
        max_u64(coord->job.furthest_applied, coord->job.progress.state.step);
}

void progress_start_from(struct coord *coord, uint64_t step)
{
    ASSERT(!coord->job.started);
    coord->job.head = step;
}

void progress_restore(struct coord *coord, const struct status *stored)
{
    coord->job.former_head = stored->step;
}

uint64_t progress_reached(const struct coord *coord)
{
    return max_u64(coord->job.head, coord->job.former_head);
}

bool progress_follows_plan(const struct coord *coord, const struct plan *plan)
{
    return plan->base.plan != 0 || (coord->job.started && !job_has_ended(plan->outcome));
}

bool progress_is_set_back(const struct coord *coord, const struct plan *plan)
{
    return plan->base.step + 1 < coord->job.head || plan->source.shares_count > 0;
}

void progress_on_plan(struct coord *coord, const struct plan *plan, bool is_live, bool rolls_back)
{
    uint64_t step = plan->base.step;
    if (coord->job.started && !job_has_ended(coord->job.outcome))
        coord->job.redoing_from = is_live ? NEVER : step;
    if (rolls_back || is_live) {
        coord->job.furthest_head = step;
        coord->job.furthest_applied = min_u64(coord->job.furthest_applied, step);
    }
    if (plan->base.plan != 0)
        coord->job.former_head = 0;
    if (!progress_follows_plan(coord, plan))
        return;
    if (plan->local.unmerged_plan == 0)
        coord->job.progress.ahead = 0;
    if (progress_is_set_back(coord, plan))
        coord->job.progress.state.step = min_u64(coord->job.progress.state.step, step);
    coord->job.head = step;
}

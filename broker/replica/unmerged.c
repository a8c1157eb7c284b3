#include "broker/replica/unmerged.h"

void unmerged_begin_round(struct worker *worker, uint32_t plan)
{
    struct replica *replica = &worker->session.replica;
    replica->local.plan = plan;
    replica->local.done = replica->holds.step;
    replica->local.entered = max_u64(replica->local.entered, replica->holds.step);
}

void unmerged_enter_step(struct worker *worker)
{
    struct local_progress *local = &worker->session.replica.local;
    local->entered = local->done + 1;
}

void unmerged_finish_step(struct worker *worker)
{
    struct local_progress *local = &worker->session.replica.local;
    local->entered = ++local->done;
    local->is_unmerged = true;
}

void unmerged_go_on(struct worker *worker)
{
    struct replica *replica = &worker->session.replica;
    replica->went_on_from = (struct state_version){replica->local.done, replica->local.plan};
}

void unmerged_stop_at(struct worker *worker, uint64_t step)
{
    struct replica *replica = &worker->session.replica;
    struct local_progress *local = &replica->local;
    local->entered = local->done = min_u64(local->done, step);
    local->is_unmerged = local->done > replica->holds.step && local->plan != 0;
}

bool unmerged_has_gone_on(const struct replica *replica, struct state_version merged)
{
    return replica->local.entered > merged.step && versions_equal(replica->went_on_from, merged);
}

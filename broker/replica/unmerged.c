#include "broker/replica/unmerged.h"

#include "broker/replica/donor.h"
#include "broker/replica/replica.h"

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

void unmerged_finish_step(struct worker *worker, uint64_t node_steps)
{
    struct local_progress *local = &worker->session.replica.local;
    local->entered = ++local->done;
    local->is_unmerged = true;
    worker->session.replica.trained_to = node_steps;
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
    replica->trained_to -= min_u64(replica->trained_to, step < local->done);
    local->entered = local->done = min_u64(local->done, step);
    local->is_unmerged = local->done > replica->holds.step && local->plan != 0;
}

bool unmerged_reload_if_behind(struct broker *broker, struct worker *worker, uint64_t trained_to)
{
    struct replica *replica = &worker->session.replica;
    /* Once is enough, since the best donor may be unable to give its state. */
    if (replica->trained_to >= trained_to || replica->reloaded_for == broker->head + 1)
        return false;
    replica->reloaded_for = broker->head + 1;
    replica_discard(worker);
    if (broker->donor.copy.trained_to < trained_to)
        state_copy_clear(&broker->donor.copy);
    broker_wake_now(broker);
    return true;
}

bool unmerged_has_gone_on(const struct replica *replica, struct state_version merged)
{
    return replica->local.entered > merged.step && versions_equal(replica->went_on_from, merged);
}

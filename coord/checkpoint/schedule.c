/* When to save. Brokers save by steps on their own. Any other save takes a plan that names its
 * step. */
#include "coord/core.h"

enum {
    /* After this many checkpoints without a skip, saves are tried twice as often again. */
    SAVES_BEFORE_SPEEDING_UP = 4,
    SKIPPED_PAUSE_MS = 1000,
    NO_MEMORY_PAUSE_MS = 5000,
};

static bool is_committed(const struct coord *coord, uint64_t step)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    return newest != NULL && newest->id.state.step >= step;
}

static bool is_on_its_way(const struct coord *coord, uint64_t step)
{
    return coord->replication.saving != NEVER && coord->replication.saving >= step;
}

void schedule_ask(struct coord *coord, uint64_t step)
{
    struct schedule *schedule = &coord->schedule;
    if (step <= coord->head && !is_committed(coord, step))
        schedule->owed = schedule->owed == NEVER ? step : max_u64(schedule->owed, step);
}

/* Nodes that each skipped by themselves might never all write their shares of one step. */
void schedule_on_heartbeat(struct coord *coord, const struct node *node)
{
    const struct plan *plan = &coord->current.plan;
    struct schedule *schedule = &coord->schedule;
    if (plan->save_every == 0 || plan->save_every != schedule->every ||
        node->heartbeat->lagged_save != plan->number || schedule->every > MAX_BYTES)
        return;
    schedule->every *= 2;
    schedule->in_time = 0;
    coord_event(
        coord, EVENT_CHECKPOINT_PROBLEM, node->name, NULL,
        "the disks cannot keep up, so checkpoints are skipped: for now one is saved every %" PRIu64
        " steps",
        schedule->every);
}

void schedule_on_commit(struct coord *coord)
{
    struct schedule *schedule = &coord->schedule;
    schedule->due_ms = coord->now_ms + coord->options.checkpoint_interval_ms;
    if (is_committed(coord, schedule->owed))
        schedule->owed = NEVER;
    if (schedule->every > coord->options.checkpoint_every &&
        ++schedule->in_time == SAVES_BEFORE_SPEEDING_UP) {
        schedule->every /= 2;
        schedule->in_time = 0;
    }
}

const char *schedule_memory_problem(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && text_is_set(node->heartbeat->save_problem))
            return node->heartbeat->save_problem;
    return NULL;
}

bool schedule_lacks_memory(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->heartbeat->skipped_save == coord->current.plan.number &&
            text_is_set(node->heartbeat->save_problem))
            return true;
    return false;
}

static bool was_skipped(struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->heartbeat->skipped_save == coord->current.plan.number)
            return coord_is_due(coord, coord->current.announced_at_ms + SKIPPED_PAUSE_MS);
    return false;
}

bool schedule_needs_change(struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    struct schedule *schedule = &coord->schedule;
    bool idle = coord->replication.saving == NEVER;
    if (schedule_lacks_memory(coord) && idle &&
        (coord->head >= plan->stop_at || schedule->owed <= coord->head))
        return coord_is_due(coord, coord->current.announced_at_ms + NO_MEMORY_PAUSE_MS);
    if (plan->shares == 0 || coord->head >= plan->stop_at)
        return false;
    /* Nothing else protects the steps since the checkpoint before it. */
    if (checkpoints_newest(coord) != checkpoints_newest_whole(coord) && schedule->owed == NEVER)
        schedule->owed = coord->head;
    if (coord->options.checkpoint_interval_ms > 0 && idle && coord->head > 0 &&
        !is_committed(coord, coord->head) && coord_is_due(coord, schedule->due_ms)) {
        schedule->due_ms = coord->now_ms + coord->options.checkpoint_interval_ms;
        schedule->owed = coord->head;
    }
    bool ordered = plan->save_at != NEVER && plan->save_at >= schedule->owed;
    return schedule->every != plan->save_every ||
           (schedule->owed <= coord->head && idle && (!ordered || was_skipped(coord)));
}

void schedule_fill(struct coord *coord, struct plan *plan, bool writer_lost)
{
    struct schedule *schedule = &coord->schedule;
    const struct plan *before = &coord->current.plan;
    uint64_t base = plan->base.step;
    uint64_t last_due = before->save_every == 0 ? 0 : base - base % before->save_every;
    if (schedule->due_ms == 0)
        schedule->due_ms = coord->now_ms + coord->options.checkpoint_interval_ms;
    /* A save that has lost one of its workers is made up for at once. */
    if (writer_lost && last_due > 0 && last_due >= before->base.step && schedule->owed == NEVER &&
        !is_committed(coord, last_due))
        schedule->owed = last_due;
    plan->save_every = schedule->every;
    if (schedule->owed <= base && !is_on_its_way(coord, schedule->owed))
        plan->save_at = base;
}

#include "coord/checkpoint/schedule.h"

#include "common/util/text.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/membership/nodes.h"

enum {
    /* After this many checkpoints without a skip, saves are tried twice as often again. */
    SAVES_BEFORE_SPEEDING_UP = 4,
    SKIPPED_PAUSE_MS = 1000,
    NO_MEMORY_PAUSE_MS = 5000,
};

void schedule_init(struct coord *coord)
{
    coord->schedule = (struct schedule){.owed = NEVER, .every = coord->options.checkpoint_every};
}

static void restart_timer(struct coord *coord)
{
    coord->schedule.timer_runs = true;
    coord->schedule.due_ms = coord->now_ms + coord->options.checkpoint_interval_ms;
}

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
    if (step <= coord->job.head && !is_committed(coord, step))
        schedule->owed = schedule->owed == NEVER ? step : max_u64(schedule->owed, step);
}

void schedule_on_heartbeat(struct coord *coord, const struct node *node)
{
    const struct plan *plan = &coord->change.current.plan;
    struct schedule *schedule = &coord->schedule;
    if (plan->save_every == 0 || plan->save_every != schedule->every ||
        node->heartbeat->lagged_save != plan->number || schedule->every > MAX_BYTES)
        return;
    schedule->every *= 2;
    schedule->in_time = 0;
    events_emit(
        coord, EVENT_CHECKPOINT_PROBLEM, node->name, NULL,
        "the disks cannot keep up, so checkpoints are skipped: for now one is saved every %" PRIu64
        " steps",
        schedule->every);
}

void schedule_on_commit(struct coord *coord)
{
    struct schedule *schedule = &coord->schedule;
    restart_timer(coord);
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
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && text_is_set(node->heartbeat->save_problem))
            return node->heartbeat->save_problem;
    return NULL;
}

bool schedule_lacks_memory(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) &&
            node->heartbeat->skipped_save == coord->change.current.plan.number &&
            text_is_set(node->heartbeat->save_problem))
            return true;
    return false;
}

static bool was_skipped(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) &&
            node->heartbeat->skipped_save == coord->change.current.plan.number)
            return context_is_due(coord, coord->change.current.announced_at_ms + SKIPPED_PAUSE_MS);
    return false;
}

bool schedule_needs_change(struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    struct schedule *schedule = &coord->schedule;
    bool idle = coord->replication.saving == NEVER;
    if (schedule_lacks_memory(coord) && idle &&
        (coord->job.head >= plan->stop_at || schedule->owed <= coord->job.head))
        return context_is_due(coord, coord->change.current.announced_at_ms + NO_MEMORY_PAUSE_MS);
    if (plan->shares == 0 || coord->job.head >= plan->stop_at)
        return false;
    /* The newest checkpoint is gone, so nothing protects the steps since the one before it. */
    if (checkpoints_newest(coord) != checkpoints_newest_whole(coord) && schedule->owed == NEVER)
        schedule->owed = coord->job.head;
    if (coord->options.checkpoint_interval_ms > 0 && idle && coord->job.head > 0 &&
        !is_committed(coord, coord->job.head) && context_is_due(coord, schedule->due_ms)) {
        restart_timer(coord);
        schedule->owed = coord->job.head;
    }
    bool ordered = plan->save_at != NEVER && plan->save_at >= schedule->owed;
    return schedule->every != plan->save_every ||
           (schedule->owed <= coord->job.head && idle && (!ordered || was_skipped(coord)));
}

void schedule_fill(struct coord *coord, struct plan *plan, bool save_lost)
{
    struct schedule *schedule = &coord->schedule;
    const struct plan *before = &coord->change.current.plan;
    uint64_t base = plan->base.step;
    uint64_t last_due = before->save_every == 0 ? 0 : base - base % before->save_every;
    if (!schedule->timer_runs)
        restart_timer(coord);
    /* A save that has lost one of its workers is made up for at once. */
    if (save_lost && last_due > 0 && last_due >= before->base.step && schedule->owed == NEVER &&
        !is_committed(coord, last_due))
        schedule->owed = last_due;
    plan->save_every = schedule->every;
    if (schedule->owed <= base && !is_on_its_way(coord, schedule->owed))
        plan->save_at = max_u64(base, plan->local.unmerged_to);
}

bool schedule_save_is_near(const struct coord *coord)
{
    /* A worker hears of it only when it begins a step. */
    uint64_t step_ms = 0;
    EACH (node, &coord->membership, nodes)
        if (node_is_connected(node))
            step_ms = max_u64(step_ms, node->heartbeat->traffic.step_us / 1000);
    return coord->options.checkpoint_interval_ms > 0 && coord->schedule.timer_runs &&
           coord->now_ms + SAVE_WARNING_MS + step_ms >= coord->schedule.due_ms;
}

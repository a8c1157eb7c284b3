#include "coord/plan/mode_sync.h"

#include <stdlib.h>

#include "common/tensor/merge.h"
#include "common/util/xalloc.h"
#include "coord/context.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/plan/candidates.h"
#include "coord/plan/mode.h"
#include "coord/plan/replay.h"
#include "coord/plan/rounds.h"
#include "coord/plan/slots.h"
#include "coord/policy/poison.h"
#include "coord/policy/stragglers.h"

static bool holders_differ(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    uint64_t patience = stragglers_patience_ms(coord);
    uint32_t planned = planned_holders(plan);
    uint32_t present = 0;
    bool wanting = false;
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; node_is_connected(node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            bool ready = worker->ready && !worker->liveness.dry &&
                         node->heartbeat->plan == plan->number && !worker->liveness.resting &&
                         !worker_is_absent(worker, patience);
            if (planned_has_slots(coord, node, i))
                present += worker_can_reach(worker, plan->base);
            else if (worker->admitted && !worker->liveness.retiring)
                wanting |= planned == 0 || (coord->job.head < plan->stop_at && ready);
        }
    }
    return present < planned ||
           (wanting &&
            (planned == 0 || planned < slots_most_holders(&coord->job.record.spec, plan)));
}

static bool any_worker_thaws(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_connected(node) && worker->thaws)
                return true;
    return false;
}

static bool needs_change(struct coord *coord)
{
    return holders_differ(coord) || stragglers_are_overdue(coord) ||
           rounds_have_lost_state(coord) ||
           (!coord->change.current.plan.thawed && any_worker_thaws(coord));
}

/* A holder has the state, so a copy that is on its way to a joiner keeps nobody from leaving. */
static bool is_moving_state(const struct coord *coord)
{
    (void)coord;
    return false;
}

/* Whether the node has a responsive worker with a valid state of at least this step. */
static bool has_state_from(const struct coord *coord, const struct node *node, uint64_t step)
{
    EACH (worker, node->heartbeat, workers)
        if (lineage_contains(&coord->job.record.lineage, worker->holds) &&
            worker->holds.step >= step && !worker_is_absent(worker, stragglers_patience_ms(coord)))
            return true;
    return false;
}

static bool can_spare(const struct coord *coord, const struct node *node)
{
    uint64_t own = 0;
    EACH (worker, node->heartbeat, workers)
        if (lineage_contains(&coord->job.record.lineage, worker->holds) &&
            !worker_is_absent(worker, stragglers_patience_ms(coord)))
            own = max_u64(own, worker->holds.step);
    EACH (other, &coord->membership, nodes)
        if (other != node && node_is_connected(other) && has_state_from(coord, other, own))
            return true;
    return false;
}

static struct state_version furthest_state(const struct coord *coord, enum filter filter)
{
    const struct lineage *lineage = &coord->job.record.lineage;
    uint64_t patience = stragglers_patience_ms(coord);
    struct state_version best = {0};
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_in(node, filter) && lineage_contains(lineage, worker->holds) &&
                (filter < STAYING || !worker->liveness.retiring) &&
                (filter < DEPENDABLE || !worker_is_absent(worker, patience)) &&
                (best.plan == 0 || replay_reach(coord, worker, filter) > best.step))
                best = lineage_at(lineage, replay_reach(coord, worker, filter));
    return best;
}

/* A node that was left out for its silence is no holder any more, but may be alive. */
static bool is_ahead_of_checkpoints(const struct coord *coord, const struct node *node)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    EACH (worker, node->heartbeat, workers)
        if (!node->hung_up && lineage_contains(&coord->job.record.lineage, worker->holds) &&
            worker->holds.step > (newest == NULL ? 0 : newest->id.state.step))
            return true;
    return false;
}

static uint64_t await_silent_until(const struct coord *coord, const struct node *node)
{
    return is_ahead_of_checkpoints(coord, node) ? node->heard_at_ms + LONG_DEADLINE_MS : 0;
}

/* Results that are only in a log beyond a broken link are awaited as long as a silent holder. */
static bool awaits_link(struct coord *coord, uint64_t step)
{
    if (coord->link_wait.step != step) {
        coord->link_wait.step = step;
        coord->link_wait.since_ms = coord->now_ms;
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "waiting up to %d seconds for a broken link, without which no worker reaches "
                    "step %" PRIu64,
                    LONG_DEADLINE_MS / 1000, step);
    }
    return coord->now_ms < coord->link_wait.since_ms + LONG_DEADLINE_MS;
}

/* An excluded node may take with it one result that the others never got, but no more. */
static bool exclusion_loses_work(struct coord *coord, struct state_version with,
                                 struct state_version without)
{
    uint64_t in_result = max_u64(1, merge_most_steps(coord->job.record.spec.local_steps));
    uint64_t saved = checkpoints_saved_step(coord);
    /* The checkpoint would then be the base, and the others may have no copy of it. */
    if (in_result > 1 && without.step < saved && with.step >= saved)
        return true;
    return without.step + in_result < with.step && awaits_link(coord, with.step);
}

static enum handover judge_leavers(const struct coord *coord, struct state_version base)
{
    struct state_version safe = furthest_state(coord, DEPENDABLE);
    return safe.plan == 0 || safe.step < base.step ? MUST_SAVE : MAY_GO;
}

/* No step is done without a plan that names its workers, so a stop cannot have missed any. */
static bool stop_is_tentative(const struct coord *coord)
{
    (void)coord;
    return false;
}

static bool has_lost_holder(const struct coord *coord, const struct candidates *candidates)
{
    uint32_t kept = 0;
    EACH (candidate, candidates, items)
        kept += candidate->chosen && candidate->had_slots;
    return kept < planned_holders(&coord->change.current.plan);
}

static bool fill_plan(struct coord *coord, struct recovery_point base,
                      struct candidates *candidates, struct plan *plan, struct arena *arena)
{
    plan->recheck = coord->rollback.recheck;
    slots_assign(coord, candidates, plan);
    struct candidate *leader = candidates_choose_leader(candidates, true);
    if (base.version.plan == 0 && leader != NULL) {
        leader->entry->init_source = true;
        plan->base = (struct state_version){0, plan->number};
    }
    struct spec spec = coord->job.record.spec;
    plan->thawed = coord->change.current.plan.thawed || any_worker_thaws(coord);
    if ((plan->thawed && !spec_thaw(&spec)) || !spec_table(&spec, &plan->table))
        out_of_memory();
    if (plan->thawed)
        free(spec.segments);
    struct region *regions = plan->table.regions;
    plan->table.regions = or_abort(arena_alloc(arena, plan->table.regions_count, sizeof *regions));
    for (uint32_t i = 0; i < plan->table.regions_count; i++)
        plan->table.regions[i] = regions[i];
    free(regions);
    if (spec.local_steps > 0)
        rounds_fill_plan(coord, candidates, plan, arena);
    /* Workers with unmerged steps cannot save the base again. */
    return has_lost_holder(coord, candidates) || plan->local.unmerged_plan != 0;
}

/* Workers may already be inside the step after the recovery point. A stop finishes that step,
 * unless the program itself has asked to stop before it. */
static uint64_t choose_stop(const struct coord *coord, struct recovery_point base,
                            const struct plan *plan)
{
    if (plan->local.unmerged_plan != 0)
        return plan->local.unmerged_to;
    if (plan_has_local_steps(plan) && base.pause != NO_PAUSE)
        return base.version.step;
    if (base.pause == PAUSE_BEFORE_POISON)
        return poison_presave_step(coord, base.version.step);
    bool is_there = coord->job.stop_at != 0 && coord->job.stop_at == base.version.step;
    return base.version.step + (base.pause == NO_PAUSE && !is_there);
}

/* The state goes with the last worker, so a stop never waits for a worker to come. */
static void advance(struct coord *coord)
{
    (void)coord;
}

static uint64_t choose_saver(const struct coord *coord)
{
    (void)coord;
    return 0;
}

/* monitor/waiting.c knows every cause for which a sync step can stall. */
static bool explain_wait(const struct coord *coord, struct strbuf *reason)
{
    (void)coord;
    (void)reason;
    return false;
}

const struct mode_ops mode_sync = {
    .needs_change = needs_change,
    .is_moving_state = is_moving_state,
    .can_spare = can_spare,
    .furthest_state = furthest_state,
    .furthest_known_step = nodes_known_head,
    .await_silent_until = await_silent_until,
    .exclusion_loses_work = exclusion_loses_work,
    .judge_leavers = judge_leavers,
    .stop_is_tentative = stop_is_tentative,
    .fill_plan = fill_plan,
    .choose_stop = choose_stop,
    .advance = advance,
    .choose_saver = choose_saver,
    .explain_wait = explain_wait,
};

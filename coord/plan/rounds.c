#include "coord/plan/rounds.h"

#include "common/tensor/merge.h"
#include "common/util/xalloc.h"
#include "coord/job/progress.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

static bool has_unmerged_steps(const struct candidate *candidate, const struct plan *plan)
{
    const struct local_progress *local = &candidate->heartbeat->local;
    return candidate->chosen && candidate->reaches_base && local->is_unmerged &&
           local->entered > plan->base.step;
}

/* The step that is open is finished, unless the program has asked to stop before it. */
static uint64_t choose_reach(const struct coord *coord, const struct candidates *candidates,
                             const struct plan *plan)
{
    uint64_t done = 0;
    uint64_t entered = 0;
    bool is_at_stop = false;
    EACH (candidate, candidates, items) {
        const struct local_progress *local = &candidate->heartbeat->local;
        if (local->plan != plan->local.unmerged_plan)
            continue;
        done = max_u64(done, local->done);
        entered = max_u64(entered, local->entered);
        is_at_stop |= has_unmerged_steps(candidate, plan) && local->entered == coord->job.stop_at;
    }
    return is_at_stop && done == coord->job.stop_at ? done : entered;
}

void rounds_fill_plan(const struct coord *coord, const struct candidates *candidates,
                      struct plan *plan, struct arena *arena)
{
    const struct spec *spec = &coord->job.record.spec;
    struct local_plan *local = &plan->local;
    struct merge_layout layout;
    if (!merge_layout_init(&layout, spec))
        out_of_memory();
    *local = (struct local_plan){.steps = spec->local_steps,
                                 .total_steps = progress_total_steps(coord),
                                 .steps_per_epoch = spec_steps_per_epoch(spec),
                                 .first_step = spec_step_in_order(spec, 0),
                                 .outer = coord->options.outer,
                                 .wire = coord->options.wire,
                                 .table = layout.table,
                                 .header_offset = layout.header_offset,
                                 .footer_offset = layout.footer_offset};
    if (!schema_own(&table_schema, &local->table, arena))
        out_of_memory();
    merge_layout_clear(&layout);
    /* Optimizers differ between workers, and a checkpoint must have the whole of one. */
    plan->shares = (uint32_t)min_u64(plan->shares, 1);
    /* No step follows the last, to make up for a node that its merge would lack. So it is done
     * again. */
    bool is_last = plan->base.step + 1 >= local->total_steps;
    EACH (candidate, candidates, items) {
        if (!is_last && has_unmerged_steps(candidate, plan))
            local->unmerged_plan =
                (uint32_t)max_u64(local->unmerged_plan, candidate->heartbeat->local.plan);
        local->awaits_holders |= candidate->chosen && !candidate->reaches_base;
    }
    local->awaits_holders &= local->unmerged_plan == 0;
    if (local->unmerged_plan != 0)
        local->unmerged_to = choose_reach(coord, candidates, plan);
}

static bool has_state(const struct worker_heartbeat *worker)
{
    return worker->holds.plan != 0 && !worker->needs_snapshot;
}

/* Counts the holders that have taken up the plan, and have a state or else lack one. */
static uint32_t count_holders(const struct coord *coord, bool with_state)
{
    uint32_t count = 0;
    EACH (node, &coord->membership, nodes)
        for (uint32_t i = 0; node_is_member(node) && i < node->heartbeat->workers_count; i++)
            count += node->heartbeat->plan == coord->change.current.plan.number &&
                     planned_has_slots(coord, node, i) &&
                     has_state(&node->heartbeat->workers[i]) == with_state;
    return count;
}

bool rounds_have_lost_state(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    return plan_has_local_steps(plan) && plan->holders > 0 &&
           (coord->job.head > plan->base.step ||
            (plan->source.shares_count == 0 && plan->base.plan != plan->number)) &&
           count_holders(coord, false) == plan->holders;
}

uint32_t rounds_find_holders_ready(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    if (!plan->local.awaits_holders)
        return 0;
    return coord->job.head > plan->base.step || count_holders(coord, true) == plan->holders
               ? plan->number
               : 0;
}

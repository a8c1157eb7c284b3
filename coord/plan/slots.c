#include "coord/plan/slots.h"

#include <stdlib.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/integrity/drift.h"
#include "coord/membership/planned.h"
#include "coord/policy/balance.h"
#include "coord/policy/stragglers.h"

/* A worker gives up a state that is slightly off only while a holder has the right one. */
static void order_reloads(struct coord *coord, struct candidates *candidates)
{
    bool has_donor = false;
    EACH (candidate, candidates, items)
        has_donor |= !candidate->reloads && candidate->reaches_base &&
                     candidate->priority == PRIORITY_HOLDER &&
                     !candidate->heartbeat->liveness.retiring;
    /* A load would cost the batch that such a worker has computed ahead. */
    has_donor &= !coord->job.record.spec.every_rank;
    EACH (candidate, candidates, items) {
        if (!has_donor || !candidate->reloads)
            continue;
        candidate->entry->reloads = true;
        candidate->reaches_base = false;
        candidate->priority = PRIORITY_BEHIND;
    }
    drift_clear_reloads(coord);
}

static int fitness_as_anchor(const struct candidate *candidate)
{
    if (candidate->priority == PRIORITY_DRY_AND_ABSENT)
        return 0;
    return candidate->priority == PRIORITY_ABSENT ? 1 : candidate->priority == PRIORITY_DRY ? 2 : 3;
}

static bool is_better_anchor(const struct candidate *one, const struct candidate *other)
{
    if (fitness_as_anchor(one) != fitness_as_anchor(other))
        return fitness_as_anchor(one) > fitness_as_anchor(other);
    if (one->heartbeat->holds.step != other->heartbeat->holds.step)
        return one->heartbeat->holds.step > other->heartbeat->holds.step;
    return one->priority < other->priority;
}

/* One holder, the anchor, must be able to reach the recovery point, so that losing that state
 * changes the plan. */
static uint32_t choose_holders(struct candidates *candidates, uint32_t slots)
{
    struct candidate *anchor = NULL;
    EACH (candidate, candidates, items)
        if (candidate->reaches_base && (anchor == NULL || is_better_anchor(candidate, anchor)))
            anchor = candidate;
    if (anchor != NULL)
        anchor->priority = PRIORITY_ANCHOR;
    uint32_t count = 0;
    for (enum priority priority = PRIORITY_ANCHOR;
         priority < PRIORITY_NONE && (priority <= PRIORITY_READY || count == 0); priority++) {
        EACH (candidate, candidates, items) {
            if (candidate->priority == priority && count < slots) {
                candidate->chosen = true;
                count++;
            }
        }
    }
    return count;
}

static void bench_stragglers(struct coord *coord, const struct candidates *candidates)
{
    EACH (candidate, candidates, items) {
        candidate->entry->benched = candidate->late && !candidate->chosen;
        if (candidate->entry->benched && planned_holders(&coord->change.current.plan) == 1)
            stragglers_count_swap(coord);
    }
}

static void assign_slots(struct candidates *candidates, uint32_t holders, struct plan *plan)
{
    uint32_t assigned = 0;
    uint32_t next = 0;
    struct allotment *allotments = xcalloc(holders, sizeof *allotments);
    EACH (candidate, candidates, items)
        if (candidate->chosen)
            allotments[assigned++].slowness = candidate->slowness;
    balance_assign(allotments, holders, plan->slots, plan->passes);
    /* Frozen tensors may have one more. */
    plan->shares = (uint32_t)min_u64(holders, MAX_SHARES - 1);
    assigned = 0;
    EACH (candidate, candidates, items) {
        if (!candidate->chosen)
            continue;
        uint32_t count = allotments[assigned].slots;
        candidate->entry->slots = (struct range){next, next + count};
        candidate->entry->share = assigned++;
        candidate->node->owner = true;
        candidate->node->has_state = true;
        next += count;
    }
    /* The slots are covered exactly once. Only a damaged database can have over MAX_SLOTS. */
    ASSERT(assigned == holders && (holders == 0 || next == plan->slots || plan->slots > MAX_SLOTS));
    free(allotments);
}

/* Running statistics show that the model has BatchNorm, which cannot normalise one sample. */
bool slots_come_in_pairs(const struct spec *spec)
{
    bool has_statistics = false;
    EACH (segment, spec, segments)
        has_statistics |= segment->role == ROLE_AVERAGE;
    return has_statistics && spec->merges && spec->micro_batch == 1 &&
           spec_slots(spec) > DEFAULT_SLOTS;
}

uint32_t slots_most_holders(const struct spec *spec, const struct plan *plan)
{
    uint32_t most = (uint32_t)divide_up(plan->slots, passes_grain(plan->passes));
    return plan->slots / 2 < most && !plan->passes.fixed && slots_come_in_pairs(spec)
               ? plan->slots / 2
               : most;
}

void slots_assign(struct coord *coord, struct candidates *candidates, struct plan *plan)
{
    plan->slots = spec_slots(&coord->job.record.spec);
    order_reloads(coord, candidates);
    plan->holders = choose_holders(candidates, slots_most_holders(&coord->job.record.spec, plan));
    assign_slots(candidates, plan->holders, plan);
    bench_stragglers(coord, candidates);
}

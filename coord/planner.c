/* Filling in a plan once its base is known: who has which slots, and where it stops and saves. */
#include <stdlib.h>

#include "common/must.h"
#include "coord/core.h"

/* Who gets slots first when there are too few. */
enum claim { CLAIM_CARRIER, CLAIM_HOLDER, CLAIM_READY, CLAIM_NONE };

struct candidate {
    struct plan_node *node;
    struct plan_worker *entry;
    const struct worker_report *report;
    enum claim claim;
    bool reaches_base, was_leader, chosen;
};

struct candidates {
    struct candidate *items;
    uint32_t items_count;
};

static struct candidate judge(const struct coord *coord, struct base base, const struct node *node,
                              uint32_t index)
{
    const struct worker_report *worker = &node->report->workers[index];
    const struct plan_worker *before = change_planned(coord, node, index);
    struct candidate candidate = {.report = worker, .was_leader = before != NULL && before->leader};
    bool live = base.checkpoint == NULL && base.name.plan != 0;
    candidate.reaches_base = lineage_holds(&coord->record.lineage, worker->holds) &&
                             base_reach(coord, worker->holds.step) == base.name.step;
    bool current = candidate.reaches_base && worker->holds.step + CLOSE_ENOUGH >= base.name.step;
    bool ready = worker->ready && node->report->plan == base_last_plan(coord);
    if (before != NULL && cover_length(before->slots) > 0)
        candidate.claim = CLAIM_HOLDER;
    else
        candidate.claim = !live || current || ready ? CLAIM_READY : CLAIM_NONE;
    return candidate;
}

static struct candidates list_nodes(const struct coord *coord, struct base base, struct plan *plan,
                                    struct arena *arena)
{
    struct candidates candidates = {0};
    plan->nodes = must(arena_alloc(arena, coord->nodes_count, sizeof *plan->nodes));
    EACH (node, coord, nodes) {
        if (!node_is_member(node))
            continue;
        const struct report *report = node->report;
        struct plan_node *planned = &plan->nodes[plan->nodes_count++];
        *planned = (struct plan_node){
            .name = node->name,
            .address = report->address,
            .incarnation = node->incarnation,
            .owner = report->workers_count == 0,
            .workers = must(arena_alloc(arena, report->workers_count, sizeof *planned->workers)),
            .workers_count = report->workers_count};
        for (uint32_t i = 0; i < report->workers_count; i++) {
            planned->workers[i] =
                (struct plan_worker){.start = report->workers[i].start, .share = UINT32_MAX};
            if (!report->workers[i].admitted)
                continue;
            struct candidate *candidate = APPEND(&candidates, items);
            *candidate = judge(coord, base, node, i);
            candidate->node = planned;
            candidate->entry = &planned->workers[i];
        }
    }
    return candidates;
}

/* Some slot holder must be able to reach the base, so that its loss changes the plan. */
static uint32_t choose_holders(struct candidates *candidates, uint32_t slots)
{
    struct candidate *carrier = NULL;
    EACH (candidate, candidates, items)
        if (candidate->reaches_base &&
            (carrier == NULL || candidate->report->holds.step > carrier->report->holds.step ||
             (candidate->report->holds.step == carrier->report->holds.step &&
              candidate->claim < carrier->claim)))
            carrier = candidate;
    if (carrier != NULL)
        carrier->claim = CLAIM_CARRIER;
    uint32_t count = 0;
    for (enum claim claim = CLAIM_CARRIER; claim < CLAIM_NONE; claim++) {
        EACH (candidate, candidates, items) {
            if (candidate->claim == claim && count < slots) {
                candidate->chosen = true;
                count++;
            }
        }
    }
    return count;
}

static void deal_slots(struct candidates *candidates, uint32_t holders, struct plan *plan)
{
    uint32_t dealt = 0;
    uint32_t next = 0;
    plan->shares = (uint32_t)min_u64(holders, MAX_SHARES);
    EACH (candidate, candidates, items) {
        if (!candidate->chosen || holders == 0)
            continue;
        uint32_t count = plan->slots / holders + (dealt < plan->slots % holders);
        candidate->entry->slots = (struct cover){next, next + count};
        candidate->entry->share = dealt++;
        candidate->node->owner = true;
        candidate->node->has_state = true;
        next += count;
    }
}

static struct candidate *choose_leader(struct candidates *candidates, bool among_holders)
{
    struct candidate *leader = NULL;
    EACH (candidate, candidates, items)
        if ((candidate->chosen || !among_holders) && (leader == NULL || candidate->was_leader))
            leader = candidate;
    if (leader != NULL)
        leader->entry->leader = true;
    return leader;
}

static void name_source(const struct coord *coord, const struct checkpoint *checkpoint,
                        struct source *source, struct arena *arena)
{
    source->id = checkpoint->id;
    source->holders = must(arena_alloc(arena, checkpoint->files_count, sizeof *source->holders));
    for (bool damaged; source->holders_count < checkpoint->files_count; source->holders_count++) {
        const struct node *holder =
            publish_holder(coord, checkpoint, source->holders_count, &damaged);
        source->holders[source->holders_count] = holder == NULL ? 0 : holder->incarnation;
    }
}

/* Workers may already be inside the step after the base, and a step is never left half done. */
static uint64_t choose_stop(const struct coord *coord, struct base base)
{
    const struct owned_plan *before = &coord->current;
    uint64_t stop_at = coord->record.spec.total_steps;
    if (base.paused)
        return base.name.step;
    if (coord->stopping)
        stop_at = min_u64(stop_at, base.name.step + 1);
    if (before->plan.stopping && before->plan.base.plan != 0 && !before->paused)
        stop_at = min_u64(stop_at, max_u64(before->plan.stop_at, base.name.step));
    return stop_at;
}

static void fill_steps(struct coord *coord, struct base base, struct candidates *candidates,
                       struct plan *plan, struct arena *arena)
{
    plan->slots = spec_slots(&coord->record.spec);
    deal_slots(candidates, choose_holders(candidates, plan->slots), plan);
    struct candidate *leader = choose_leader(candidates, true);
    if (base.name.plan == 0 && leader != NULL) {
        leader->entry->founder = true;
        plan->base = (struct state_name){0, plan->number};
    }
    plan->stop_at = choose_stop(coord, base);
    plan->save_every = coord->save_every;
    if (coord->save_wanted)
        plan->save_at = base.name.step;
    if (!spec_table(&coord->record.spec, &plan->table))
        out_of_memory();
    struct lane *lanes = plan->table.lanes;
    plan->table.lanes = must(arena_alloc(arena, plan->table.lanes_count, sizeof *lanes));
    for (uint32_t i = 0; i < plan->table.lanes_count; i++)
        plan->table.lanes[i] = lanes[i];
    free(lanes);
}

void planner_fill(struct coord *coord, struct base base, struct plan *plan, struct arena *arena)
{
    plan->base = base.name;
    plan->save_at = NEVER;
    plan->exact = coord->options.exact;
    plan->stopping = coord->stopping;
    plan->outcome = coord->outcome;
    plan->reason = coord->reason;
    if (base.checkpoint != NULL)
        name_source(coord, base.checkpoint, &plan->source, arena);
    struct candidates candidates = list_nodes(coord, base, plan, arena);
    if (job_has_ended(coord->outcome))
        choose_leader(&candidates, false);
    else if (coord->started)
        fill_steps(coord, base, &candidates, plan, arena);
    free(candidates.items);
    world_fill(coord, plan, arena);
}

/* Filling in a plan once its base is known: who has which slots, and where it stops and saves. */
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

/* Who gets slots first. */
enum priority {
    PRIORITY_ANCHOR,
    PRIORITY_HOLDER,
    PRIORITY_READY,
    /* The rest get them only if there is nobody else. */
    PRIORITY_RESTING,
    PRIORITY_BEHIND,
    PRIORITY_ABSENT,
    PRIORITY_DRY, /* It can only keep the state, until a worker with batches has it. */
    PRIORITY_DRY_AND_ABSENT,
    PRIORITY_NONE,
};

struct candidate {
    struct plan_node *node;
    struct plan_worker *entry;
    const struct worker_heartbeat *heartbeat;
    enum priority priority;
    uint16_t slowness;
    bool reloads, reaches_base, late, had_slots, was_leader, chosen;
};

struct candidates {
    struct candidate *items;
    uint32_t items_count;
};

enum { MOST_OUTVOTED = 2 };

/* The answers to the freeze travelled at another speed than the reports that led to it. */
enum { LATENESS_SLACK_MS = 50 };

static struct candidate judge(const struct coord *coord, struct recovery_point base,
                              const struct step_progress *step_progress, const struct node *node,
                              uint32_t index)
{
    const struct worker_heartbeat *worker = &node->heartbeat->workers[index];
    const struct plan_worker *before = change_planned(coord, node, index);
    struct candidate candidate = {.heartbeat = worker,
                                  .slowness = node->slowness[index] == 0 ? USUAL_SLOWNESS
                                                                         : node->slowness[index],
                                  .had_slots = change_has_slots(coord, node, index),
                                  .was_leader = before != NULL && before->leader};
    bool live = base.checkpoint == NULL && base.version.plan != 0;
    candidate.reaches_base = lineage_contains(&coord->record.lineage, worker->holds) &&
                             replay_reach(coord, worker) == base.version.step;
    candidate.late =
        straggler_deadline(coord, step_progress, node, index) <= coord->now_ms + LATENESS_SLACK_MS;
    bool current =
        candidate.reaches_base && worker->applied.step + CLOSE_ENOUGH >= base.version.step;
    bool ready = worker->ready && node->heartbeat->plan == last_plan_with_base(coord);
    if (worker->liveness.dry && !coord->streams.exhausted)
        candidate.priority = worker_is_absent(worker, step_progress->patience_ms)
                                 ? PRIORITY_DRY_AND_ABSENT
                                 : PRIORITY_DRY;
    /* A coordinator that has restarted knows only what the brokers say of the last plan. */
    else if (worker->state == WORKER_TRAINING &&
             node->heartbeat->plan == last_plan_with_base(coord))
        candidate.priority =
            candidate.late || worker->liveness.away ? PRIORITY_ABSENT : PRIORITY_HOLDER;
    else if (worker_is_absent(worker, step_progress->patience_ms))
        candidate.priority = PRIORITY_ABSENT;
    else if (live && !current && !ready)
        candidate.priority = PRIORITY_BEHIND;
    else
        candidate.priority = worker->liveness.resting ? PRIORITY_RESTING : PRIORITY_READY;
    return candidate;
}

static struct candidates list_nodes(const struct coord *coord, struct recovery_point base,
                                    struct plan *plan, struct arena *arena)
{
    struct candidates candidates = {0};
    struct step_progress step_progress = stragglers_step_progress(coord);
    plan->nodes = or_abort(arena_alloc(arena, coord->nodes_count, sizeof *plan->nodes));
    EACH (node, coord, nodes) {
        if (!node_is_member(node))
            continue;
        const struct heartbeat *heartbeat = node->heartbeat;
        struct plan_node *planned = &plan->nodes[plan->nodes_count++];
        *planned = (struct plan_node){
            .name = node->name,
            .address = heartbeat->address,
            .incarnation = node->incarnation,
            .token = heartbeat->token,
            .owner = heartbeat->workers_count == 0 && !node->excluded,
            .excluded = node->excluded,
            .workers =
                or_abort(arena_alloc(arena, heartbeat->workers_count, sizeof *planned->workers)),
            .workers_count = heartbeat->workers_count};
        for (uint32_t i = 0; i < heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &heartbeat->workers[i];
            planned->workers[i] = (struct plan_worker){
                .start = worker->start,
                .share = UINT32_MAX,
                .released = base.releases && worker->liveness.retiring,
                .reloads =
                    base.rolls_back || (job_has_ended(coord->outcome) && coord->drift.mixed &&
                                        !job_has_ended(coord->current.plan.outcome)),
                .given_up = node->outvoted[i] >= MOST_OUTVOTED};
            if (!worker->admitted || node->excluded || planned->workers[i].released ||
                planned->workers[i].given_up || !change_can_use(worker, base.version) ||
                (base.rolls_back && worker->liveness.departing))
                continue;
            struct candidate *candidate = APPEND(&candidates, items);
            *candidate = judge(coord, base, &step_progress, node, i);
            candidate->reloads = node->reloads[i] && !worker->liveness.departing;
            candidate->reaches_base &= !base.rolls_back;
            candidate->node = planned;
            candidate->entry = &planned->workers[i];
        }
    }
    return candidates;
}

/* Workers give up a state that is a little off only while another with slots has the right one. */
static void order_reloads(struct coord *coord, struct candidates *candidates)
{
    bool has_donor = false;
    EACH (candidate, candidates, items)
        has_donor |= !candidate->reloads && candidate->reaches_base &&
                     candidate->priority == PRIORITY_HOLDER &&
                     !candidate->heartbeat->liveness.retiring;
    EACH (candidate, candidates, items) {
        if (!has_donor || !candidate->reloads)
            continue;
        candidate->entry->reloads = true;
        candidate->reaches_base = false;
        candidate->priority = PRIORITY_BEHIND;
    }
    EACH (node, coord, nodes)
        memset(node->reloads, 0, sizeof node->reloads);
}

static int fitness_to_carry(const struct candidate *candidate)
{
    if (candidate->priority == PRIORITY_DRY_AND_ABSENT)
        return 0;
    return candidate->priority == PRIORITY_ABSENT ? 1 : candidate->priority == PRIORITY_DRY ? 2 : 3;
}

static bool carries_better(const struct candidate *one, const struct candidate *other)
{
    if (fitness_to_carry(one) != fitness_to_carry(other))
        return fitness_to_carry(one) > fitness_to_carry(other);
    if (one->heartbeat->holds.step != other->heartbeat->holds.step)
        return one->heartbeat->holds.step > other->heartbeat->holds.step;
    return one->priority < other->priority;
}

/* Some slot holder must be able to reach the base, so that its loss changes the plan. */
static uint32_t choose_holders(struct candidates *candidates, uint32_t slots)
{
    struct candidate *anchor = NULL;
    EACH (candidate, candidates, items)
        if (candidate->reaches_base && (anchor == NULL || carries_better(candidate, anchor)))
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

static void bench_the_late(struct coord *coord, const struct candidates *candidates)
{
    EACH (candidate, candidates, items) {
        candidate->entry->benched = candidate->late && !candidate->chosen;
        if (candidate->entry->benched && plan_holders(&coord->current.plan) == 1) {
            coord->swaps = coord->swap_step == coord->head ? coord->swaps + 1 : 1;
            coord->swap_step = coord->head;
        }
    }
}

static void assign_slots(struct candidates *candidates, uint32_t holders, struct plan *plan)
{
    uint32_t dealt = 0;
    uint32_t next = 0;
    struct allotment *allotments = xcalloc(holders, sizeof *allotments);
    EACH (candidate, candidates, items)
        if (candidate->chosen)
            allotments[dealt++].slowness = candidate->slowness;
    balance_assign(allotments, holders, plan->slots);
    plan->shares = (uint32_t)min_u64(holders, MAX_SHARES);
    dealt = 0;
    EACH (candidate, candidates, items) {
        if (!candidate->chosen)
            continue;
        uint32_t count = allotments[dealt].slots;
        candidate->entry->slots = (struct range){next, next + count};
        candidate->entry->share = dealt++;
        candidate->node->owner = true;
        candidate->node->has_state = true;
        next += count;
    }
    free(allotments);
}

static int fitness_to_lead(const struct candidate *candidate)
{
    return 2 * (candidate->priority != PRIORITY_ABSENT) + candidate->was_leader;
}

static struct candidate *choose_leader(struct candidates *candidates, bool among_holders)
{
    struct candidate *leader = NULL;
    EACH (candidate, candidates, items)
        if ((candidate->chosen || !among_holders) &&
            (leader == NULL || fitness_to_lead(candidate) > fitness_to_lead(leader)))
            leader = candidate;
    if (leader != NULL)
        leader->entry->leader = true;
    return leader;
}

/* A worker that comes late to the end must not do the leader's work a second time. */
static bool has_had_last_leader(const struct coord *coord)
{
    EACH (node, coord, nodes)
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
            checkpoint->files[share], copy_index_holder(coord, checkpoint, share, 0)};
}

static bool writer_is_lost(const struct coord *coord, const struct candidates *candidates)
{
    uint32_t kept = 0;
    EACH (candidate, candidates, items)
        kept += candidate->chosen && candidate->had_slots;
    return kept < plan_holders(&coord->current.plan);
}

/* Workers may already be inside the step after the base. That is finished, unless the program
 * itself has asked to stop before it. */
static uint64_t choose_stop(const struct coord *coord, struct recovery_point base,
                            const struct plan *plan)
{
    const struct owned_plan *before = &coord->current;
    uint64_t stop_at = coord->record.spec.total_steps;
    if (coord->streams.exhausted)
        return base.version.step;
    if (base.pause != NO_PAUSE)
        return base.pause == PAUSE_TO_LEAVE || coord_is_async(coord)
                   ? base.version.step
                   : poison_presave_step(coord, base.version.step);
    bool is_there = coord->stop_at != 0 && coord->stop_at == base.version.step;
    /* In async mode the batches that others have passed are made up for. */
    if (coord->stopping)
        stop_at = min_u64(
            stop_at, coord_is_async(coord)
                         ? max_u64(plan->serving.commit_log.pending_batches.next, coord->stop_at)
                         : base.version.step + !is_there);
    if (before->plan.stopping && before->plan.base.plan != 0 && before->pause == NO_PAUSE)
        stop_at = min_u64(stop_at, max_u64(before->plan.stop_at, base.version.step));
    return stop_at;
}

static void fill_steps(struct coord *coord, struct recovery_point base,
                       struct candidates *candidates, struct plan *plan, struct arena *arena)
{
    plan->slots = spec_slots(&coord->record.spec);
    plan->recheck = coord->rollback.recheck;
    order_reloads(coord, candidates);
    plan->holders = choose_holders(candidates, plan->slots);
    assign_slots(candidates, plan->holders, plan);
    bench_the_late(coord, candidates);
    struct candidate *leader = choose_leader(candidates, true);
    if (base.version.plan == 0 && leader != NULL) {
        leader->entry->init_source = true;
        plan->base = (struct state_version){0, plan->number};
    }
    plan->stop_at = choose_stop(coord, base, plan);
    schedule_fill(coord, plan, writer_is_lost(coord, candidates));
    if (!spec_table(&coord->record.spec, &plan->table))
        out_of_memory();
    struct region *regions = plan->table.regions;
    plan->table.regions = or_abort(arena_alloc(arena, plan->table.regions_count, sizeof *regions));
    for (uint32_t i = 0; i < plan->table.regions_count; i++)
        plan->table.regions[i] = regions[i];
    free(regions);
}

/* No save outlives its plan here, so any that was due is made up for. */
static void fill_servers(struct coord *coord, struct recovery_point base, struct plan *plan)
{
    shards_fill(coord, base, plan);
    plan->stop_at = choose_stop(coord, base, plan);
    schedule_fill(coord, plan, true);
}

void planner_fill(struct coord *coord, struct recovery_point base, struct plan *plan,
                  struct arena *arena)
{
    plan->base = base.version;
    plan->run_id = coord->record.run_id;
    plan->save_at = NEVER;
    plan->exact = coord->options.exact && !coord->record.spec.stream;
    plan->stopping = coord->stopping;
    plan->asked_stop_at = coord->stop_at;
    plan->outcome = coord->outcome;
    plan->reason = coord->reason;
    if (base.checkpoint != NULL)
        name_source(coord, base.checkpoint, &plan->source, arena);
    struct candidates candidates = list_nodes(coord, base, plan, arena);
    if (job_has_ended(coord->outcome) && !has_had_last_leader(coord))
        choose_leader(&candidates, false);
    if (!job_has_ended(coord->outcome) && coord->started && coord_is_async(coord))
        fill_servers(coord, base, plan);
    else if (!job_has_ended(coord->outcome) && coord->started)
        fill_steps(coord, base, &candidates, plan, arena);
    free(candidates.items);
}

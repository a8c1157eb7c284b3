/* A death, a silence, a straggler, a join, a drain, a save and the end all take this one path:
 * store a new number, freeze the brokers, choose a base, store the plan, announce it. */
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

enum { LONG_WAIT_MS = 10000 };

uint32_t plan_holders(const struct plan *plan)
{
    uint32_t count = 0;
    EACH (node, plan, nodes)
        EACH (worker, node, workers)
            count += range_length(worker->slots) > 0;
    return count;
}

static int by_name(const void *name, const void *node)
{
    return strverscmp(name, ((const struct plan_node *)node)->name);
}

const struct plan_node *planned_node(const struct plan *plan, const char *name,
                                     uint64_t incarnation)
{
    const struct plan_node *node =
        plan->nodes_count == 0
            ? NULL
            : bsearch(name, plan->nodes, plan->nodes_count, sizeof *node, by_name);
    return node != NULL && node->incarnation == incarnation ? node : NULL;
}

const struct plan_worker *planned_worker(const struct plan_node *node, uint32_t index,
                                         uint32_t start)
{
    if (node == NULL || index >= node->workers_count || node->workers[index].start != start)
        return NULL;
    return &node->workers[index];
}

const struct plan_worker *change_planned(const struct coord *coord, const struct node *node,
                                         uint32_t index)
{
    const struct worker_heartbeat *worker = &node->heartbeat->workers[index];
    return worker->admitted
               ? planned_worker(planned_node(&coord->current.plan, node->name, node->incarnation),
                                index, worker->start)
               : NULL;
}

bool change_can_use(const struct worker_heartbeat *worker, struct state_version base)
{
    return !worker->liveness.departing || versions_equal(worker->holds, base);
}

bool change_has_slots(const struct coord *coord, const struct node *node, uint32_t index)
{
    const struct plan_worker *planned = change_planned(coord, node, index);
    return planned != NULL && range_length(planned->slots) > 0;
}

static bool members_differ(const struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    uint32_t found = 0;
    EACH (node, coord, nodes) {
        bool planned = planned_node(plan, node->name, node->incarnation) != NULL;
        if (node_is_member(node) && !planned)
            return true;
        found += planned && (node_is_member(node) || node->dismissed);
    }
    return found != plan->nodes_count;
}

static bool holders_differ(const struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    uint64_t patience = patience_ms(coord);
    uint32_t planned = plan_holders(plan);
    uint32_t present = 0;
    bool wanting = false;
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; node_is_connected(node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            bool ready = worker->ready && !worker->liveness.dry &&
                         node->heartbeat->plan == plan->number && !worker->liveness.resting &&
                         !worker_is_absent(worker, patience);
            if (change_has_slots(coord, node, i))
                present += change_can_use(worker, plan->base);
            else if (worker->admitted && !worker->liveness.retiring)
                wanting |= planned == 0 || (coord->head < plan->stop_at && ready);
        }
    }
    return present < planned || (wanting && (planned == 0 || planned < plan->slots));
}

static bool pause_is_over(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    return coord->current.pause != NO_PAUSE && newest != NULL &&
           newest->id.state.step >= coord->current.plan.stop_at;
}

static bool someone_would_leave(const struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    bool shards_move =
        plan_has_servers(plan) && !plan_initializes_servers(plan) && !shards_are_open(coord);
    if (coord->current.pause == PAUSE_TO_LEAVE || shards_move)
        return false;
    EACH (node, coord, nodes) {
        if (node_is_leaving(node) && !node->dismissed)
            return true;
        for (uint32_t i = 0; node_is_member(node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            const struct plan_worker *planned = change_planned(coord, node, i);
            if (worker->admitted && worker->liveness.retiring &&
                (planned == NULL || !planned->released))
                return true;
        }
    }
    return false;
}

/* A share turns out to be damaged only when it is read. A later save of the same state may also
 * take the checkpoint's place, which is then pruned. */
static bool source_is_broken(const struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (newest == NULL || plan->source.shares_count == 0 || coord->head > plan->base.step)
        return false;
    if (!saves_equal(newest->id, plan->source.id))
        return true;
    for (uint32_t share = 0; share < plan->source.shares_count; share++) {
        uint64_t holder = plan->source.shares[share].holder;
        if (copy_index_holder(coord, newest, share, holder) != holder)
            return true;
    }
    return false;
}

/* The job is over when the state at which it stops is committed. If that state came from the
 * checkpoint, it must have been read first, or damage would pass for success. */
static void conclude_if_saved(struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    if (plan->shares == 0 || newest == NULL || newest->id.state.step != plan->stop_at ||
        (saves_equal(newest->id, plan->source.id) && !any_worker_has_applied(coord, plan->base)))
        return;
    if (plan->stop_at == coord->record.spec.total_steps ||
        (coord->current.exhausted && !plan->stopping))
        coord_conclude(coord, JOB_FINISHED, true, NULL);
    else if (coord->current.pause == NO_PAUSE)
        coord_conclude(coord, JOB_STOPPED, true, NULL);
}

static bool needs_change(struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    bool any_member = false;
    bool needs_links = false;
    EACH (node, coord, nodes) {
        any_member |= node_is_member(node);
        needs_links |= node_is_member(node) && node->heartbeat->grouped;
    }
    if (job_has_ended(plan->outcome) && !any_member)
        return false;
    conclude_if_saved(coord);
    if (coord->must_change || coord->outcome != plan->outcome ||
        coord->stopping != plan->stopping || source_is_broken(coord))
        return true;
    if (job_has_ended(coord->outcome) || (needs_links && !coord->started))
        return members_differ(coord);
    if (coord->started &&
        (coord_is_async(coord) ? shards_need_init_source(coord)
                               : holders_differ(coord) || stragglers_are_overdue(coord)))
        return true;
    return coord->started &&
           (members_differ(coord) || (coord->streams.exhausted && !coord->current.exhausted) ||
            pause_is_over(coord) || someone_would_leave(coord) || schedule_needs_change(coord));
}

static void begin(struct coord *coord)
{
    coord->record.plan++;
    coord->phase = PHASE_PREPARING;
    coord->phase_revision = coord_revise(coord);
    coord->change_began_ms = coord->now_ms;
}

static void freeze(struct coord *coord)
{
    coord->fence = coord->record.plan;
    coord->phase = PHASE_FENCING;
    EACH (node, coord, nodes)
        if (node_is_up(node))
            send_heartbeat_reply(coord, node);
}

static bool everyone_has_answered(struct coord *coord)
{
    EACH (node, coord, nodes) {
        if (node_is_member(node) && node->heartbeat->fenced != coord->fence) {
            xreplace(&coord->waiting_for, "waiting for %s to answer", node->name);
            return false;
        }
    }
    return true;
}

/* Storing a lower base withdraws every checkpoint above it, in the same transaction. */
static void record_base(struct coord *coord, struct plan *plan)
{
    struct lineage *lineage = &coord->record.lineage;
    if (plan->base.plan != 0) {
        lineage_branch(lineage, plan->base, plan->number);
        checkpoints_withdraw_above(coord, plan->base.step);
        plan->lineage = *lineage;
    } else if (coord->started && !job_has_ended(plan->outcome)) {
        lineage->starts_count = 0;
    }
    if (coord->started && !job_has_ended(plan->outcome)) {
        coord->record.corrupt_from = 0;
        /* All replicas are alike when they have loaded one checkpoint. */
        if (plan->source.shares_count > 0 || plan->base.step < coord->record.checked_at)
            coord->record.checked_at = plan->base.step;
        coord->recovery.closed = true;
    }
    if (coord->started || job_has_ended(plan->outcome)) {
        EACH (node, coord, nodes) {
            const struct plan_node *planned = planned_node(plan, node->name, node->incarnation);
            node->had_slots = planned != NULL && planned->has_state;
        }
    }
}

/* The status says so sooner, but an operator may only be reading the log. */
static void tell_of_wait(struct coord *coord)
{
    if (coord->told_wait_of == coord->fence || coord->waiting_for == NULL ||
        !coord_is_due(coord, coord->change_began_ms + LONG_WAIT_MS))
        return;
    coord->told_wait_of = coord->fence;
    coord_event(coord, EVENT_WARNING, NULL, NULL, "%s", coord->waiting_for);
}

static void decide(struct coord *coord)
{
    struct recovery_point base;
    if (recovery_is_asking(coord) || !everyone_has_answered(coord))
        return;
    if (!recovery_point_choose(coord, &base)) {
        tell_of_wait(coord);
        return;
    }
    free(coord->waiting_for);
    coord->waiting_for = NULL;
    struct owned_plan *next = &coord->next;
    *next = (struct owned_plan){.plan.number = coord->fence,
                                .arena = or_abort(arena_new()),
                                .pause = base.pause,
                                .exhausted = coord->streams.exhausted};
    planner_fill(coord, base, &next->plan, next->arena);
    record_base(coord, &next->plan);
    if (!schema_own(&plan_schema, &next->plan, next->arena))
        out_of_memory();
    history_on_plan(coord, base.checkpoint != NULL || base.version.plan == 0);
    plan_events_emit(coord, base);
    outcome_on_plan(coord, base);
    goodput_on_plan(coord);
    progress_on_plan(coord);
    coord->must_change = false;
    coord->phase = PHASE_STORING;
    coord->phase_revision = coord_revise(coord);
}

bool change_send_plan(struct coord *coord, struct node *node)
{
    const struct plan *plan = &coord->current.plan;
    if (planned_node(plan, node->name, node->incarnation) == NULL)
        return false;
    node->plan_sent_ms = coord->now_ms;
    coord_send(coord, TO_NODE, node->incarnation, (struct message){MSG_PLAN, .plan = *plan});
    return true;
}

static void announce(struct coord *coord)
{
    arena_free(coord->current.arena);
    coord->current = coord->next;
    coord->current.announced_at_ms = coord->now_ms;
    coord->next = (struct owned_plan){0};
    coord->phase = PHASE_STEADY;
    coord->replication.due_ms = coord->wake_at_ms = coord->now_ms;
    EACH (node, coord, nodes)
        if (!change_send_plan(coord, node) && node_is_up(node))
            send_heartbeat_reply(coord, node);
}

void change_advance(struct coord *coord)
{
    bool stored = coord->stored.revision >= coord->phase_revision;
    /* After a restart, steps go on until every broker is in touch to answer at once. */
    if (coord->phase == PHASE_STORING && stored)
        announce(coord);
    else if (coord->phase == PHASE_PREPARING && stored && membership_has_heard_all(coord))
        freeze(coord);
    if (coord->phase == PHASE_FENCING)
        decide(coord);
    if (coord->phase == PHASE_STEADY && needs_change(coord))
        begin(coord);
}

#include "coord/plan/change.h"

#include <stdlib.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/record.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/membership/stream_ranks.h"
#include "coord/plan/planner.h"
#include "coord/plan/recovery_point.h"
#include "coord/plan/triggers.h"

enum { LONG_WAIT_MS = 10000 };

void change_prepare(struct coord *coord)
{
    if (coord->change.phase != PHASE_STEADY || !triggers_call_for_change(coord))
        return;
    /* Plan numbers rise. Only a peer or a damaged database can drive them to their limit. */
    ASSERT(coord->job.record.plan >= coord->change.current.plan.number ||
           coord->change.current.plan.number >= INT32_MAX);
    coord->change.phase = PHASE_PREPARING;
    coord->change.phase_revision = record_draw_plan(coord);
    coord->change.began_ms = coord->now_ms;
}

static bool is_stored_in(const struct coord *coord, enum phase phase)
{
    ASSERT(coord->change.phase_revision <= coord->job.record.revision);
    return coord->change.phase == phase &&
           coord->store.stored.revision >= coord->change.phase_revision;
}

bool change_fence(struct coord *coord)
{
    if (!is_stored_in(coord, PHASE_PREPARING) || !nodes_have_all_reported(coord))
        return false;
    coord->change.fence = coord->job.record.plan;
    coord->change.phase = PHASE_FENCING;
    return true;
}

static bool everyone_has_answered(struct coord *coord)
{
    EACH (node, &coord->membership, nodes) {
        if (node_is_member(node) && (node->heartbeat->fenced != coord->change.fence ||
                                     !stream_ranks_are_known_to(coord, node))) {
            xreplace(&coord->change.waiting_for, "waiting for %s to answer", node->name);
            return false;
        }
    }
    return true;
}

/* A lower recovery point withdraws every checkpoint above it, in the same revision of the
 * record. */
static void update_record(struct coord *coord, struct plan *plan)
{
    if (plan->base.plan != 0) {
        record_branch_lineage(coord, plan);
        checkpoints_withdraw_above(coord, plan->base.step);
        plan->lineage = coord->job.record.lineage;
    } else if (coord->job.started && !job_has_ended(plan->outcome)) {
        record_forget_lineage(coord);
    }
    if (coord->job.started && !job_has_ended(plan->outcome)) {
        if (coord->job.record.corrupt_from != 0)
            record_roll_back_to(coord, plan->base.step);
        /* All replicas are alike when they have loaded one checkpoint. */
        if (plan->source.shares_count > 0 || plan->base.step < coord->job.record.checked_at)
            record_set_checked_at(coord, plan->base.step);
        coord->takeover.closed = true;
    }
    if (coord->job.started || job_has_ended(plan->outcome))
        planned_note_holders(coord, plan);
}

/* The status says so sooner, but an operator may only be reading the log. */
static void report_long_wait(struct coord *coord)
{
    if (coord->change.told_wait_of == coord->change.fence || coord->change.waiting_for == NULL ||
        !context_is_due(coord, coord->change.began_ms + LONG_WAIT_MS))
        return;
    coord->change.told_wait_of = coord->change.fence;
    events_emit(coord, EVENT_WARNING, NULL, NULL, "%s", coord->change.waiting_for);
}

bool change_decide(struct coord *coord, struct recovery_point *base)
{
    if (coord->change.phase != PHASE_FENCING || nodes_await_job_answer(coord) ||
        coord->store.database_problem != NULL || !everyone_has_answered(coord))
        return false;
    if (!recovery_point_choose(coord, base)) {
        report_long_wait(coord);
        return false;
    }
    ASSERT(coord->change.next.arena == NULL);
    ASSERT(base->checkpoint == NULL || versions_equal(base->version, base->checkpoint->id.state));
    free(coord->change.waiting_for);
    coord->change.waiting_for = NULL;
    struct owned_plan *next = &coord->change.next;
    *next = (struct owned_plan){.plan.number = coord->change.fence,
                                .arena = or_abort(arena_new()),
                                .pause = base->pause,
                                .exhausted = coord->streams.exhausted};
    planner_fill(coord, *base, &next->plan, next->arena);
    update_record(coord, &next->plan);
    if (!schema_own(&plan_schema, &next->plan, next->arena))
        out_of_memory();
    context_clear_change_request(coord);
    coord->change.phase = PHASE_STORING;
    coord->change.phase_revision = record_revise(coord);
    return true;
}

bool change_install(struct coord *coord)
{
    if (!is_stored_in(coord, PHASE_STORING))
        return false;
    ASSERT(coord->change.next.arena != NULL &&
           coord->change.next.plan.number == coord->change.fence);
    arena_free(coord->change.current.arena);
    coord->change.current = coord->change.next;
    coord->change.current.announced_at_ms = coord->now_ms;
    coord->change.next = (struct owned_plan){0};
    coord->change.phase = PHASE_STEADY;
    context_request_reconcile(coord);
    context_wake_now(coord);
    return true;
}

void change_start_over(struct coord *coord)
{
    context_request_change(coord);
    if (coord->change.phase != PHASE_STORING)
        coord->change.phase = PHASE_STEADY;
}

void change_clear(struct change *change)
{
    arena_free(change->current.arena);
    arena_free(change->next.arena);
    free(change->waiting_for);
}

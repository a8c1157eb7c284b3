#include "coord/plan/candidates.h"

#include "common/util/xalloc.h"
#include "coord/job/record.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/plan/replay.h"
#include "coord/policy/balance.h"
#include "coord/policy/stragglers.h"

/* A worker whose state has differed from the majority's this often is given up. */
enum { MOST_OUTVOTED = 2 };

/* The answers to the fence may have travelled at another speed than the heartbeats that led to
 * it. */
enum { LATENESS_SLACK_MS = 50 };

static struct candidate judge(const struct coord *coord, struct recovery_point base,
                              const struct step_progress *progress, const struct node *node,
                              uint32_t index)
{
    const struct worker_heartbeat *worker = &node->heartbeat->workers[index];
    const struct plan_worker *before = planned_current_worker(coord, node, index);
    struct candidate candidate = {.heartbeat = worker,
                                  .slowness = balance_slowness(node, index),
                                  .had_slots = planned_has_slots(coord, node, index),
                                  .was_leader = before != NULL && before->leader,
                                  .is_rank_0 = node->ranked && node->ranks.begin + index == 0};
    bool live = base.checkpoint == NULL && base.version.plan != 0;
    candidate.reaches_base = lineage_contains(&coord->job.record.lineage, worker->holds) &&
                             replay_reach(coord, worker, CONNECTED) == base.version.step;
    candidate.late =
        stragglers_deadline(coord, progress, node, index) <= coord->now_ms + LATENESS_SLACK_MS;
    bool current =
        candidate.reaches_base && worker->applied.step + CLOSE_ENOUGH >= base.version.step;
    bool ready = worker->ready && node->heartbeat->plan == record_last_plan_with_base(coord);
    if (worker->liveness.dry && !coord->streams.exhausted)
        candidate.priority = worker_is_absent(worker, progress->patience_ms)
                                 ? PRIORITY_DRY_AND_ABSENT
                                 : PRIORITY_DRY;
    else if (coord->job.record.spec.every_rank)
        candidate.priority = PRIORITY_HOLDER;
    /* A coordinator that has restarted knows only what the brokers say of the last plan. */
    else if (worker->state == WORKER_TRAINING &&
             node->heartbeat->plan == record_last_plan_with_base(coord))
        candidate.priority =
            candidate.late || worker->liveness.away ? PRIORITY_ABSENT : PRIORITY_HOLDER;
    else if (worker_is_absent(worker, progress->patience_ms))
        candidate.priority = PRIORITY_ABSENT;
    else if (live && !current && !ready)
        candidate.priority = PRIORITY_BEHIND;
    else
        candidate.priority = worker->liveness.resting ? PRIORITY_RESTING : PRIORITY_READY;
    return candidate;
}

struct candidates candidates_list(const struct coord *coord, struct recovery_point base,
                                  struct plan *plan, struct arena *arena)
{
    struct candidates candidates = {0};
    struct step_progress progress = stragglers_step_progress(coord);
    plan->nodes = or_abort(arena_alloc(arena, coord->membership.nodes_count, sizeof *plan->nodes));
    EACH (node, &coord->membership, nodes) {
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
                    base.rolls_back || (job_has_ended(coord->job.outcome) && coord->drift.mixed &&
                                        !job_has_ended(coord->change.current.plan.outcome)),
                .given_up = node->drift.outvoted[i] >= MOST_OUTVOTED};
            if (!worker->admitted || node->excluded || planned->workers[i].released ||
                planned->workers[i].given_up || !worker_can_reach(worker, base.version) ||
                (base.rolls_back && worker->liveness.departing))
                continue;
            struct candidate *candidate = APPEND(&candidates, items);
            *candidate = judge(coord, base, &progress, node, i);
            candidate->reloads = node->drift.reloads[i] && !worker->liveness.departing;
            candidate->reaches_base &= !base.rolls_back;
            candidate->node = planned;
            candidate->entry = &planned->workers[i];
        }
    }
    return candidates;
}

static int fitness_to_lead(const struct candidate *candidate)
{
    return 4 * (candidate->priority != PRIORITY_ABSENT) + 2 * candidate->was_leader +
           candidate->is_rank_0;
}

struct candidate *candidates_choose_leader(struct candidates *candidates, bool among_holders)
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

#include "coord/plan/mode_ps.h"

#include "common/proto/commit_log.h"
#include "common/util/text.h"
#include "coord/context.h"
#include "coord/job/checkpoints.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"
#include "coord/membership/servers.h"
#include "coord/membership/stream_ranks.h"
#include "coord/plan/candidates.h"
#include "coord/plan/init_source.h"
#include "coord/plan/mode.h"
#include "coord/plan/shards.h"
#include "coord/policy/stragglers.h"

/* This many nodes are asked in turn to start a worker that saves. */
enum { MOST_SAVERS = 3 };

static bool needs_change(struct coord *coord)
{
    return init_source_needs_change(coord);
}

static bool is_moving_state(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    return plan_has_servers(plan) && !plan_initializes_servers(plan) && !servers_are_open(coord);
}

static bool can_spare(const struct coord *coord, const struct node *spared)
{
    uint64_t stripes = 0;
    bool has_worker = false;
    EACH (node, &coord->membership, nodes) {
        if (node == spared || !node_is_connected(node))
            continue;
        stripes |= node->heartbeat->server.held;
        EACH (worker, node->heartbeat, workers)
            has_worker |=
                worker->admitted && (worker->awaits_servers ||
                                     !worker_is_absent(worker, stragglers_patience_ms(coord)));
    }
    bool initializing =
        plan_initializes_servers(&coord->change.current.plan) && !servers_are_open(coord);
    return has_worker && (initializing || stripes == ALL_STRIPES);
}

/* The stripes that the node can bring to the state of that commit log, by applying what it has
 * staged. */
static uint64_t stripes_reached(const struct coord *coord, const struct node *node,
                                const struct commit_log *commit_log)
{
    return commit_log_reached_by(commit_log, &node->heartbeat->server, &coord->job.record.lineage);
}

/* The furthest commit log to which every stripe can be brought, or NULL. The log of a node without
 * stripes does not count, since it may lack the init source's pending batches. */
static const struct commit_log *best_commit_log(const struct coord *coord, enum filter filter)
{
    const struct commit_log *best = NULL;
    EACH (server, &coord->membership, nodes) {
        const struct commit_log *commit_log = &server->heartbeat->server.commit_log;
        uint64_t stripes = 0;
        if (!node_is_in(server, filter) || !servers_have_stripes_on(coord, server) ||
            !pending_batches_fit(&commit_log->pending_batches, commit_log->state.step) ||
            (best != NULL && best->state.step >= commit_log->state.step))
            continue;
        EACH (node, &coord->membership, nodes)
            stripes |= node_is_in(node, filter) ? stripes_reached(coord, node, commit_log) : 0;
        if (stripes == ALL_STRIPES)
            best = commit_log;
    }
    return best;
}

static struct state_version furthest_state(const struct coord *coord, enum filter filter)
{
    const struct commit_log *commit_log = best_commit_log(coord, filter);
    return commit_log == NULL ? (struct state_version){0} : commit_log->state;
}

/* The servers may have commits of which no worker in reach has heard. */
static uint64_t furthest_known_step(const struct coord *coord)
{
    uint64_t head = nodes_known_head(coord);
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && servers_have_stripes_on(coord, node))
            head = max_u64(head, node->heartbeat->server.commit_log.state.step);
    return head;
}

/* While shards move, the only copy of one may be on a node that is to give it up. A node that this
 * coordinator has not heard from may have any. */
static uint64_t await_silent_until(const struct coord *coord, const struct node *node)
{
    bool may_have_shard = servers_have_stripes_on(coord, node) || node->message == NULL;
    return may_have_shard ? nodes_awaited_until(coord, node) : 0;
}

/* A worker hears of a commit only once every server has it, and such a commit must not be lost. */
static bool exclusion_loses_work(struct coord *coord, struct state_version with,
                                 struct state_version without)
{
    (void)with;
    return without.step < nodes_known_head(coord);
}

/* Only a worker can save the servers' state, so the last one that leaves does that first. */
static enum handover judge_leavers(const struct coord *coord, struct state_version base)
{
    struct state_version safe = furthest_state(coord, STAYING);
    bool node_stays = false;
    bool worker_stays = false;
    bool worker_goes = false;
    EACH (node, &coord->membership, nodes) {
        node_stays |= node_is_in(node, STAYING);
        EACH (worker, node->heartbeat, workers) {
            bool present = node_is_connected(node) && worker->admitted;
            bool stays = node_is_in(node, STAYING) && !worker->liveness.retiring;
            worker_stays |=
                present && stays && !worker_is_absent(worker, stragglers_patience_ms(coord));
            worker_goes |= present && !stays;
        }
    }
    bool shards_stay = safe.plan != 0 && safe.step == base.step;
    if (!shards_stay)
        return node_stays ? MUST_MOVE_SHARDS : MUST_SAVE;
    return worker_goes && !worker_stays ? MUST_SAVE : MAY_GO;
}

/* Such a stop rests on old heartbeats: a worker may have come back and made commits since. */
static bool stop_is_tentative(const struct coord *coord)
{
    return coord->job.outcome == JOB_STOPPED && coord->job.stopping &&
           !coord->job.ends_with_state && !text_is_set(coord->job.reason) &&
           plan_has_servers(&coord->change.current.plan) &&
           !job_has_ended(coord->change.current.plan.outcome);
}

/* No save outlives its plan here, so this always returns true. */
static bool fill_plan(struct coord *coord, struct recovery_point base,
                      struct candidates *candidates, struct plan *plan, struct arena *arena)
{
    (void)candidates;
    (void)arena;
    const struct commit_log *commit_log = base.checkpoint == NULL && base.version.plan != 0
                                              ? best_commit_log(coord, CONNECTED)
                                              : NULL;
    if (commit_log == NULL && !init_source_fill(coord, plan))
        return true;
    if (commit_log != NULL) {
        plan->servers_plan.commit_log = *commit_log;
        EACH (node, plan, nodes)
            if (!node->excluded)
                node->shard.held =
                    stripes_reached(coord, nodes_find(coord, node->incarnation), commit_log);
    }
    plan->servers_plan.spec = coord->job.record.spec;
    plan->shares = 1;
    shards_place(coord, plan);
    return true;
}

/* A stop first makes up for the pending batches that later ones have overtaken. */
static uint64_t choose_stop(const struct coord *coord, struct recovery_point base,
                            const struct plan *plan)
{
    if (base.pause != NO_PAUSE)
        return base.version.step;
    return max_u64(plan->servers_plan.commit_log.pending_batches.next, coord->job.stop_at);
}

/* Only a worker can put the servers' state into the program's form, so a stop waits for one. The
 * wait has a deadline only after a signal, when this machine may not have long. */
static void advance(struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    bool unsaved = coord->job.head > (newest == NULL ? 0 : newest->id.state.step);
    bool lacks_saver = coord->job.stopping && plan_has_servers(&coord->change.current.plan) &&
                       coord->change.phase == PHASE_STEADY && nodes_count_workers(coord) == 0 &&
                       coord->replication.saving == NEVER;
    if (!lacks_saver || !coord->job.signalled)
        coord->saver.seen_ms = coord->now_ms;
    if (lacks_saver && (!unsaved || context_is_due(coord, coord->saver.seen_ms + LONG_DEADLINE_MS)))
        lifecycle_conclude(coord, JOB_STOPPED, false,
                           unsaved ? "no worker was left to save the last steps" : NULL);
}

/* A node whose workers have trained is known to be able to run the program. */
static int fitness_to_save(const struct node *node)
{
    bool has_trained = false;
    EACH (worker, node->heartbeat, workers)
        has_trained |= worker->commits > 0;
    return 4 * has_trained + 2 * node_is_connected(node) + (node->state == NODE_UP);
}

static uint64_t choose_saver(const struct coord *coord)
{
    const struct node *chosen = NULL;
    uint32_t tries = 0;
    bool served = false;
    EACH (node, &coord->membership, nodes) {
        served |= servers_have_stripes_on(coord, node);
        if (!node_is_member(node) || node->heartbeat->workers_count == 0 ||
            stream_ranks_is_spare(coord, node))
            continue;
        if (node->heartbeat->saver_step >= coord->job.head)
            tries++;
        else if (chosen == NULL || fitness_to_save(node) > fitness_to_save(chosen))
            chosen = node;
    }
    bool wanted =
        served && coord->job.head > checkpoints_saved_step(coord) && !kind_has_fixed_ranks(coord);
    return wanted && chosen != NULL && tries < MOST_SAVERS ? chosen->incarnation : 0;
}

static bool explain_wait(const struct coord *coord, struct strbuf *reason)
{
    const struct plan *plan = &coord->change.current.plan;
    const struct worker_heartbeat *latest = NULL;
    if (!plan_has_servers(plan))
        return false;
    if (!servers_are_open(coord)) {
        strbuf_set(reason, "the servers are getting the state of step %" PRIu64, plan->base.step);
        return true;
    }
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            const struct liveness *liveness = &worker->liveness;
            if (!node_is_connected(node) || !worker->admitted)
                continue;
            if (worker->awaits_servers) {
                strbuf_set(
                    reason,
                    "%s.%td is leaving the loop, and waits for the servers' state to save it",
                    node->name, worker - node->heartbeat->workers);
                return true;
            }
            if (latest != NULL && latest->liveness.quiet_ms >= liveness->quiet_ms &&
                (liveness->away || !latest->liveness.away))
                continue;
            latest = worker;
            strbuf_set(reason, "waiting for %s.%td%s", node->name,
                       worker - node->heartbeat->workers,
                       liveness->away ? " to come back to the loop" : "");
        }
    }
    if (latest == NULL)
        strbuf_set(reason, "the servers have step %" PRIu64 ", and wait for a worker%s",
                   coord->job.head,
                   !coord->job.stopping ? ""
                   : coord->job.signalled
                       ? " to save it; the job fails unless one comes within a minute of the signal"
                       : " to save it; start one, or give it up with SIGTERM to the coordinator");
    return latest == NULL || latest->liveness.away ||
           (latest->liveness.quiet_ms > 0 && coord->job.head < plan->stop_at);
}

const struct mode_ops mode_ps = {
    .needs_change = needs_change,
    .is_moving_state = is_moving_state,
    .can_spare = can_spare,
    .furthest_state = furthest_state,
    .furthest_known_step = furthest_known_step,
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

/* Async mode's servers: which state they can reach, who gets which shard, and which worker gives
 * them a state when they have none. */
#include <stdlib.h>

#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"
#include "coord/core.h"

enum {
    /* With equal workers a gradient misses one commit of each other one. This allows for a worker
     * that is about as many times slower. */
    STALENESS_PER_WORKER = 8,
    MOST_DOUBLINGS = 20,
    /* Nodes that are asked in turn to start a worker that saves. */
    MOST_SAVERS = 3,
};

uint32_t shards_count_workers(const struct coord *coord)
{
    uint32_t count = 0;
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            count += node_is_connected(node) && worker->admitted;
    return count;
}

uint64_t shards_staleness(const struct coord *coord)
{
    if (coord->options.staleness != NEVER)
        return coord->options.staleness;
    return STALENESS_PER_WORKER * max_u64(1, shards_count_workers(coord));
}

static uint64_t reach_of(const struct coord *coord, const struct node *node,
                         const struct commit_log *commit_log)
{
    return commit_log_reached_by(commit_log, &node->heartbeat->server, &coord->record.lineage);
}

bool shards_node_has_any(const struct coord *coord, const struct node *node)
{
    const struct server_heartbeat *server = &node->heartbeat->server;
    return server->held != 0 && lineage_contains(&coord->record.lineage, server->commit_log.state);
}

/* A commit log without stripes may be from before a init source's pending batches had come. */
const struct commit_log *shards_best_commit_log(const struct coord *coord, enum filter filter)
{
    const struct commit_log *best = NULL;
    EACH (server, coord, nodes) {
        const struct commit_log *commit_log = &server->heartbeat->server.commit_log;
        uint64_t stripes = 0;
        if (!node_is_in(server, filter) || !shards_node_has_any(coord, server) ||
            !pending_batches_fit(&commit_log->pending_batches, commit_log->state.step) ||
            (best != NULL && best->state.step >= commit_log->state.step))
            continue;
        EACH (node, coord, nodes)
            stripes |= node_is_in(node, filter) ? reach_of(coord, node, commit_log) : 0;
        if (stripes == ALL_STRIPES)
            best = commit_log;
    }
    return best;
}

bool shards_are_open(const struct coord *coord)
{
    EACH (node, coord, nodes)
        if (node->heartbeat->plan == coord->current.plan.number && node->heartbeat->server.open)
            return true;
    return false;
}

bool shards_can_spare(const struct coord *coord, const struct node *spared)
{
    uint64_t stripes = 0;
    bool has_worker = false;
    EACH (node, coord, nodes) {
        if (node == spared || !node_is_connected(node))
            continue;
        stripes |= node->heartbeat->server.held;
        EACH (worker, node->heartbeat, workers)
            has_worker |= worker->admitted &&
                          (worker->awaits_servers || !worker_is_absent(worker, patience_ms(coord)));
    }
    bool initializing = plan_initializes_servers(&coord->current.plan) && !shards_are_open(coord);
    return has_worker && (initializing || stripes == ALL_STRIPES);
}

struct hosts {
    struct plan_node *items[STRIPES];
    uint32_t items_count;
};

/* Who holds shards first. */
enum fitness { FIT_SERVER, FIT_WITH_WORKERS, FIT_LEAVING, FITNESSES };

static enum fitness fitness_of(const struct coord *coord, const struct plan_node *planned)
{
    if (planned->excluded)
        return FITNESSES;
    if (node_is_leaving(find_node(coord, planned->incarnation)))
        return FIT_LEAVING;
    return planned->workers_count == 0 ? FIT_SERVER : FIT_WITH_WORKERS;
}

/* For a lone server, a node with workers keeps the backup: the one that has most of it already. */
static struct plan_node *choose_stand_in(const struct coord *coord, const struct plan *plan)
{
    struct plan_node *best = NULL;
    EACH (node, plan, nodes)
        if (node->shard.primary.end == 0 && fitness_of(coord, node) == FIT_WITH_WORKERS &&
            (best == NULL ||
             __builtin_popcountll(node->shard.held) > __builtin_popcountll(best->shard.held)))
            best = node;
    return best;
}

static void place_shards(const struct coord *coord, struct plan *plan)
{
    struct hosts hosts = {0};
    for (enum fitness fitness = 0; fitness < FITNESSES && hosts.items_count == 0; fitness++)
        EACH (node, plan, nodes)
            if (fitness_of(coord, node) == fitness && hosts.items_count < STRIPES)
                hosts.items[hosts.items_count++] = node;
    uint32_t count = hosts.items_count;
    for (uint32_t i = 0; i < count; i++) {
        struct range shard = {i * STRIPES / count, (i + 1) * STRIPES / count};
        hosts.items[i]->shard.primary = shard;
        struct plan_node *backup =
            count > 1 ? hosts.items[(i + 1) % count] : choose_stand_in(coord, plan);
        if (backup != NULL)
            backup->shard.backup = shard;
    }
    EACH (node, plan, nodes)
        node->has_state = shard_stripes(&node->shard) != 0;
    if (count > 0)
        plan->serving.sequencer = hosts.items[0]->incarnation;
}

/* 0 for a worker that cannot be the init source. Loading a state takes long, and longer on each
 * try. */
static int fitness_to_initialize(const struct coord *coord, const struct node *node, uint32_t index)
{
    const struct worker_heartbeat *worker = &node->heartbeat->workers[index];
    if (!node_is_connected(node) || !worker->admitted || worker->liveness.retiring)
        return 0;
    const struct plan_worker *planned = change_planned(coord, node, index);
    bool was_init_source = planned != NULL && planned->init_source;
    uint64_t allowed_ms = patience_ms(coord);
    if (was_init_source)
        allowed_ms *= (uint64_t)LENIENCE << min_u64(coord->swaps, MOST_DOUBLINGS);
    return worker_is_absent(worker, allowed_ms) ? 1 : 2 + was_init_source;
}

struct init_source {
    const struct node *node;
    uint32_t index;
    int fitness;
};

static struct init_source choose_init_source(const struct coord *coord)
{
    struct init_source best = {0};
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; i < node->heartbeat->workers_count; i++) {
            struct init_source init_source = {node, i, fitness_to_initialize(coord, node, i)};
            const struct plan_worker *planned = change_planned(coord, node, i);
            if (init_source.fitness > best.fitness ||
                (init_source.fitness == best.fitness && init_source.fitness > 0 &&
                 planned != NULL && planned->init_source))
                best = init_source;
        }
    }
    return best;
}

static bool is_new(const struct coord *coord, struct init_source init_source)
{
    const struct plan_worker *planned = change_planned(coord, init_source.node, init_source.index);
    return planned == NULL || !planned->init_source;
}

bool shards_need_init_source(const struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    if (plan_has_servers(plan) && (!plan_initializes_servers(plan) || shards_are_open(coord)))
        return false;
    struct init_source init_source = choose_init_source(coord);
    return init_source.node == NULL ? plan_has_servers(plan) : is_new(coord, init_source);
}

static bool begin_initialization(struct coord *coord, struct plan *plan)
{
    struct init_source init_source = choose_init_source(coord);
    if (init_source.node == NULL)
        return false;
    coord->swaps = plan_initializes_servers(&coord->current.plan) && !shards_are_open(coord)
                       ? coord->swaps + is_new(coord, init_source)
                       : 0;
    plan_find_node(plan, init_source.node->incarnation)->workers[init_source.index].init_source =
        true;
    if (plan->base.plan == 0)
        plan->base = (struct state_version){0, plan->number};
    plan->serving.commit_log =
        (struct commit_log){plan->base, plan->number, .pending_batches.next = plan->base.step};
    return true;
}

void shards_fill(struct coord *coord, struct recovery_point base, struct plan *plan)
{
    const struct commit_log *commit_log = base.checkpoint == NULL && base.version.plan != 0
                                              ? shards_best_commit_log(coord, CONNECTED)
                                              : NULL;
    if (commit_log == NULL && !begin_initialization(coord, plan))
        return;
    if (commit_log != NULL) {
        plan->serving.commit_log = *commit_log;
        EACH (node, plan, nodes)
            if (!node->excluded)
                node->shard.held = reach_of(coord, find_node(coord, node->incarnation), commit_log);
    }
    plan->serving.spec = coord->record.spec;
    plan->shares = 1;
    place_shards(coord, plan);
}

/* A node whose workers have trained is known to be able to run the program. */
static int fitness_to_save(const struct node *node)
{
    bool has_trained = false;
    EACH (worker, node->heartbeat, workers)
        has_trained |= worker->commits > 0;
    return 4 * has_trained + 2 * node_is_connected(node) + (node->state == NODE_UP);
}

uint64_t shards_choose_saver(const struct coord *coord)
{
    const struct node *chosen = NULL;
    uint32_t tries = 0;
    bool served = false;
    EACH (node, coord, nodes) {
        served |= shards_node_has_any(coord, node);
        if (!node_is_member(node) || node->heartbeat->workers_count == 0)
            continue;
        if (node->heartbeat->saver_step >= coord->head)
            tries++;
        else if (chosen == NULL || fitness_to_save(node) > fitness_to_save(chosen))
            chosen = node;
    }
    bool wanted = served && coord->head > checkpoints_saved_step(coord) && !ranks_are_fixed(coord);
    return wanted && chosen != NULL && tries < MOST_SAVERS ? chosen->incarnation : 0;
}

/* Only a worker can put the servers' state into the program's form, so a stop waits for one.
 * Only a signal, after which this machine may not have long, sets that a deadline. */
void shards_advance(struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    bool unsaved = coord->head > (newest == NULL ? 0 : newest->id.state.step);
    bool lacks_saver = coord->stopping && plan_has_servers(&coord->current.plan) &&
                       coord->phase == PHASE_STEADY && shards_count_workers(coord) == 0 &&
                       coord->replication.saving == NEVER;
    if (!lacks_saver || !coord->signalled)
        coord->saver_seen_ms = coord->now_ms;
    if (lacks_saver && (!unsaved || coord_is_due(coord, coord->saver_seen_ms + LONG_DEADLINE_MS)))
        coord_conclude(coord, JOB_STOPPED, false,
                       unsaved ? "no worker was left to save the last steps" : NULL);
}

bool shards_explain_wait(const struct coord *coord, struct error *reason)
{
    const struct plan *plan = &coord->current.plan;
    const struct worker_heartbeat *latest = NULL;
    if (!plan_has_servers(plan))
        return false;
    if (!shards_are_open(coord)) {
        error_set(reason, "the servers are getting the state of step %" PRIu64, plan->base.step);
        return true;
    }
    EACH (node, coord, nodes) {
        EACH (worker, node->heartbeat, workers) {
            const struct liveness *its = &worker->liveness;
            if (!node_is_connected(node) || !worker->admitted)
                continue;
            if (worker->awaits_servers) {
                error_set(reason,
                          "%s.%td is leaving the loop, and waits for the servers' state to save it",
                          node->name, worker - node->heartbeat->workers);
                return true;
            }
            if (latest != NULL && latest->liveness.quiet_ms >= its->quiet_ms &&
                (its->away || !latest->liveness.away))
                continue;
            latest = worker;
            error_set(reason, "waiting for %s.%td%s", node->name, worker - node->heartbeat->workers,
                      its->away ? " to come back to the loop" : "");
        }
    }
    if (latest == NULL)
        error_set(reason, "the servers have step %" PRIu64 ", and wait for a worker%s", coord->head,
                  !coord->stopping ? ""
                  : coord->signalled
                      ? " to save it; the job fails unless one comes within a minute of the signal"
                      : " to save it; start one, or give it up with SIGTERM to the coordinator");
    return latest == NULL || latest->liveness.away ||
           (latest->liveness.quiet_ms > 0 && coord->head < plan->stop_at);
}

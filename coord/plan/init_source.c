#include "coord/plan/init_source.h"

#include "common/util/assert.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/membership/servers.h"
#include "coord/policy/stragglers.h"

enum { MOST_DOUBLINGS = 20 };

/* Returns 0 for a worker that cannot be the init source. Loading a state takes long, so the one
 * that is at it gets more time, and more with each retry. */
static int fitness_to_initialize(const struct coord *coord, const struct node *node, uint32_t index)
{
    const struct worker_heartbeat *worker = &node->heartbeat->workers[index];
    if (!node_is_connected(node) || !worker->admitted || worker->liveness.retiring)
        return 0;
    const struct plan_worker *planned = planned_current_worker(coord, node, index);
    bool was_init_source = planned != NULL && planned->init_source;
    uint64_t allowed_ms = stragglers_patience_ms(coord);
    if (was_init_source)
        allowed_ms *= (uint64_t)LENIENCE << min_u64(coord->server_init.retries, MOST_DOUBLINGS);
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
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; i < node->heartbeat->workers_count; i++) {
            struct init_source init_source = {node, i, fitness_to_initialize(coord, node, i)};
            const struct plan_worker *planned = planned_current_worker(coord, node, i);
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
    const struct plan_worker *planned =
        planned_current_worker(coord, init_source.node, init_source.index);
    return planned == NULL || !planned->init_source;
}

bool init_source_needs_change(const struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    if (plan_has_servers(plan) && (!plan_initializes_servers(plan) || servers_are_open(coord)))
        return false;
    struct init_source init_source = choose_init_source(coord);
    return init_source.node == NULL ? plan_has_servers(plan) : is_new(coord, init_source);
}

bool init_source_fill(struct coord *coord, struct plan *plan)
{
    struct init_source init_source = choose_init_source(coord);
    if (init_source.node == NULL)
        return false;
    coord->server_init.retries =
        plan_initializes_servers(&coord->change.current.plan) && !servers_are_open(coord)
            ? coord->server_init.retries + is_new(coord, init_source)
            : 0;
    const struct plan_node *planned = plan_find_node(plan, init_source.node->incarnation);
    ASSERT(planned != NULL);
    planned->workers[init_source.index].init_source = true;
    if (plan->base.plan == 0)
        plan->base = (struct state_version){0, plan->number};
    plan->servers_plan.commit_log =
        (struct commit_log){plan->base, plan->number, .pending_batches.next = plan->base.step};
    return true;
}

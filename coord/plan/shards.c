#include "coord/plan/shards.h"

#include "common/util/assert.h"
#include "coord/membership/nodes.h"

struct hosts {
    struct plan_node *items[STRIPES];
    uint32_t items_count;
};

/* Shards go to the first of these kinds of node that the plan has. */
enum fitness { FIT_SERVER, FIT_WITH_WORKERS, FIT_LEAVING, FITNESSES };

static enum fitness fitness_of(const struct coord *coord, const struct plan_node *planned)
{
    if (planned->excluded)
        return FITNESSES;
    if (node_is_leaving(nodes_find(coord, planned->incarnation)))
        return FIT_LEAVING;
    return planned->workers_count == 0 ? FIT_SERVER : FIT_WITH_WORKERS;
}

/* A lone server's backup goes to the node with workers that has most of it already. */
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

void shards_place(const struct coord *coord, struct plan *plan)
{
    struct hosts hosts = {0};
    for (enum fitness fitness = 0; fitness < FITNESSES && hosts.items_count == 0; fitness++)
        EACH (node, plan, nodes)
            if (fitness_of(coord, node) == fitness && hosts.items_count < STRIPES)
                hosts.items[hosts.items_count++] = node;
    uint32_t count = hosts.items_count;
    uint32_t covered = 0;
    for (uint32_t i = 0; i < count; i++) {
        struct range shard = {i * STRIPES / count, (i + 1) * STRIPES / count};
        ASSERT(shard.begin == covered && shard.end > covered);
        covered = shard.end;
        hosts.items[i]->shard.primary = shard;
        struct plan_node *backup =
            count > 1 ? hosts.items[(i + 1) % count] : choose_stand_in(coord, plan);
        if (backup != NULL)
            backup->shard.backup = shard;
    }
    ASSERT(count == 0 || covered == STRIPES);
    EACH (node, plan, nodes)
        node->has_state = shard_stripes(&node->shard) != 0;
    if (count > 0)
        plan->servers_plan.sequencer = hosts.items[0]->incarnation;
}

#include "coord/membership/planned.h"

#include <stdlib.h>
#include <string.h>

#include "coord/membership/nodes.h"

uint32_t planned_holders(const struct plan *plan)
{
    uint32_t count = 0;
    EACH (node, plan, nodes)
        EACH (worker, node, workers)
            count += range_length(worker->slots) > 0;
    return count;
}

uint32_t planned_count_workers(const struct coord *coord, const struct plan *plan)
{
    return plan_has_servers(plan) ? nodes_count_workers(coord) : planned_holders(plan);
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

const struct plan_worker *planned_current_worker(const struct coord *coord, const struct node *node,
                                                 uint32_t index)
{
    const struct worker_heartbeat *worker = &node->heartbeat->workers[index];
    return worker->admitted ? planned_worker(planned_node(&coord->change.current.plan, node->name,
                                                          node->incarnation),
                                             index, worker->start)
                            : NULL;
}

bool planned_has_slots(const struct coord *coord, const struct node *node, uint32_t index)
{
    const struct plan_worker *planned = planned_current_worker(coord, node, index);
    return planned != NULL && range_length(planned->slots) > 0;
}

void planned_note_holders(struct coord *coord, const struct plan *plan)
{
    EACH (node, &coord->membership, nodes) {
        const struct plan_node *planned = planned_node(plan, node->name, node->incarnation);
        node->had_slots = planned != NULL && planned->has_state;
    }
}

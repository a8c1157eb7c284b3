#include "coord/plan/exclusion.h"

#include "coord/job/kind.h"
#include "coord/membership/connectivity.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/plan/mode.h"

static uint32_t holders_on(const struct coord *coord, const struct node *node)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < node->heartbeat->workers_count; i++)
        count += !kind_of_job(coord)->lockstep || planned_has_slots(coord, node, i);
    return count;
}

static void take_exclusions_back(struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && node->excluded)
            context_request_change(coord);
    connectivity_readmit_all(coord);
}

/* Of the nodes that can be spared, excludes the one with the most broken links, and then with the
 * fewest holders. */
static void exclude_worst(struct coord *coord)
{
    struct node *worst = NULL;
    const struct node *worst_peer = NULL;
    uint32_t most = 0;
    bool any = false;
    EACH (node, &coord->membership, nodes) {
        const struct node *peer = NULL;
        if (!node_is_connected(node) ||
            connectivity_count_broken(coord, node, SILENCE_MS, &peer) == 0)
            continue;
        any = true;
        /* Links that break together do not fall silent at the same moment. */
        uint32_t count =
            connectivity_count_broken(coord, node, SILENCE_MS / 2, &(const struct node *){NULL});
        if (count < most || !mode_of_job(coord)->can_spare(coord, node) ||
            (worst != NULL && count == most && holders_on(coord, node) > holders_on(coord, worst)))
            continue;
        worst = node;
        worst_peer = peer;
        most = count;
    }
    /* Neither end can be spared, perhaps because the wrong node is out. */
    if (worst == NULL && any)
        take_exclusions_back(coord);
    if (worst != NULL)
        connectivity_exclude(coord, worst, worst_peer);
}

void exclusion_advance(struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    if (coord->change.phase != PHASE_STEADY || coord->change_requested)
        return;
    /* If the connected nodes have no workers left, the excluded ones are the only way on. */
    if (planned_count_workers(coord, plan) == 0) {
        take_exclusions_back(coord);
        return;
    }
    if (connectivity_needs_review(coord) && !connectivity_readmit_one(coord))
        exclude_worst(coord);
}

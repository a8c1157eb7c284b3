/* Numbering the workers, for programs that cut their data by rank. A node keeps its ranks while it
 * is up, and a newcomer takes over those of a node that has gone. Brokers repeat theirs in each
 * report, so nothing is stored. */
#include "coord/core.h"

/* The end of some node's ranks that overlap these, or 0. */
static uint32_t end_of_overlap(const struct coord *coord, struct cover ranks)
{
    EACH (node, coord, nodes)
        if (node_is_up(node) && node->ranked && covers_overlap(node->ranks, ranks))
            return node->ranks.end;
    return 0;
}

static struct cover free_ranks(const struct coord *coord, const struct node *node)
{
    uint32_t count = node->report->workers_count;
    if (cover_length(node->ranks) == count && end_of_overlap(coord, node->ranks) == 0)
        return node->ranks;
    struct cover ranks = {0, count};
    for (uint32_t end; (end = end_of_overlap(coord, ranks)) != 0;)
        ranks = (struct cover){end, end + count};
    return ranks;
}

void ranks_on_report(struct coord *coord, struct node *node)
{
    const struct ranking *ranking = &node->report->ranking;
    if (ranking->world_size == 0 || ranking->world_size > MAX_NODES * MAX_NODE_WORKERS ||
        ranking->ranks.end > ranking->world_size)
        return;
    node->ranks = ranking->ranks;
    node->ranked = true;
    coord->world_size = (uint32_t)max_u64(coord->world_size, ranking->world_size);
}

void ranks_advance(struct coord *coord)
{
    bool news = false;
    if (!members_have_all_reported(coord) ||
        (coord->world_size == 0 && members_up(coord) < coord->options.min_nodes))
        return;
    EACH (node, coord, nodes) {
        if (!node_is_up(node) || node->ranked)
            continue;
        node->ranks = free_ranks(coord, node);
        node->ranked = news = true;
        coord->world_size = (uint32_t)max_u64(coord->world_size, node->ranks.end);
    }
    EACH (node, coord, nodes)
        if (news && node_is_up(node))
            members_guide(coord, node);
}

#include "coord/membership/ranks.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/stream_ranks.h"

/* Returns the end of another node's ranks that overlap these, or 0 if none do. */
static uint32_t end_of_overlap(const struct coord *coord, const struct node *self,
                               struct range ranks)
{
    EACH (node, &coord->membership, nodes)
        if (node != self && node_is_up(node) && node->ranked && ranges_overlap(node->ranks, ranks))
            return node->ranks.end;
    return 0;
}

static bool may_keep_ranks(const struct coord *coord, const struct node *node)
{
    return range_length(node->ranks) == node->heartbeat->workers_count &&
           end_of_overlap(coord, node, node->ranks) == 0;
}

static struct range free_ranks(const struct coord *coord, const struct node *node)
{
    uint32_t count = node->heartbeat->workers_count;
    if (may_keep_ranks(coord, node))
        return node->ranks;
    struct range ranks = {0, count};
    for (uint32_t end; (end = end_of_overlap(coord, node, ranks)) != 0;)
        ranks = (struct range){end, end + count};
    return ranks;
}

void ranks_on_heartbeat(struct coord *coord, struct node *node)
{
    const struct ranking *ranking = &node->heartbeat->ranking;
    if (ranking->world_size == 0 || ranking->world_size > MAX_NODES * MAX_NODE_WORKERS ||
        ranking->ranks.end > ranking->world_size || node->ranked)
        return;
    if (stream_ranks_count(coord) > 0 && !node->had_slots &&
        end_of_overlap(coord, node, ranking->ranks) != 0)
        return;
    node->ranks = ranking->ranks;
    node->ranked = node->heartbeat->generation.number == coord->membership.generation.number;
    coord->membership.world_size =
        stream_ranks_count(coord) > 0
            ? stream_ranks_count(coord)
            : (uint32_t)max_u64(coord->membership.world_size, ranking->world_size);
}

void ranks_fill_vacancies(struct coord *coord)
{
    /* A node that was lost may have come back to find its ranks taken. */
    EACH (node, &coord->membership, nodes)
        node->ranked &= !node_is_up(node) || may_keep_ranks(coord, node);
    for (int anew = 0; anew < 2; anew++) {
        EACH (node, &coord->membership, nodes) {
            if (node->state != NODE_UP || node->ranked || (!anew && !may_keep_ranks(coord, node)))
                continue;
            struct range ranks = free_ranks(coord, node);
            if ((node->ranked = ranks.end <= coord->membership.world_size))
                node->ranks = ranks;
        }
    }
}

/* A group of fixed ranks that has formed without the node must start again. */
static void note_latecomer(struct coord *coord, const struct node *node)
{
    if (coord->membership.generation.node_failure == NULL && node->heartbeat->workers_count > 0)
        coord->membership.generation.node_failure =
            xformat("%s has joined after the others had started", node->name);
}

bool ranks_advance(struct coord *coord)
{
    bool news = false;
    bool first = coord->membership.world_size == 0;
    if (!nodes_have_all_reported(coord) ||
        (first ? nodes_count_up(coord) < coord->options.min_nodes
               : kind_has_fixed_ranks(coord) || coord->membership.generation.over))
        return false;
    if (stream_ranks_count(coord) > 0)
        return stream_ranks_advance(coord);
    EACH (node, &coord->membership, nodes) {
        if (!node_is_up(node) || node->ranked)
            continue;
        uint32_t count = node->heartbeat->workers_count;
        node->ranks = first && count > 0 ? (struct range){coord->membership.world_size,
                                                          coord->membership.world_size + count}
                                         : free_ranks(coord, node);
        node->ranked = news = true;
        coord->membership.world_size =
            (uint32_t)max_u64(coord->membership.world_size, node->ranks.end);
        if (!first)
            note_latecomer(coord, node);
    }
    if (first)
        coord->membership.first_world_size = coord->membership.world_size;
    return news;
}

static int by_first_rank(const void *a, const void *b)
{
    const struct rank_table_node *left = a;
    const struct rank_table_node *right = b;
    if (left->ranks.begin != right->ranks.begin)
        return left->ranks.begin < right->ranks.begin ? -1 : 1;
    return left->incarnation < right->incarnation ? -1 : 1;
}

struct rank_table ranks_build_table(const struct coord *coord)
{
    struct rank_table rank_table = {coord->membership.generation.number,
                                    coord->membership.world_size};
    if (!nodes_have_all_reported(coord))
        return (struct rank_table){0};
    EACH (node, &coord->membership, nodes)
        if (node_is_up(node) && node->ranked && range_length(node->ranks) > 0)
            *APPEND(&rank_table, nodes) = (struct rank_table_node){
                node->name, node->heartbeat->address, node->incarnation, node->ranks};
    if (rank_table.nodes_count > 0) {
        qsort(rank_table.nodes, rank_table.nodes_count, sizeof *rank_table.nodes, by_first_rank);
        rank_table.master_port =
            nodes_find(coord, rank_table.nodes[0].incarnation)->heartbeat->master_port;
    }
    return rank_table;
}

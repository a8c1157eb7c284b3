/* The copies of shares that the nodes have reported, as one sorted list. */
#include <stdlib.h>

#include "common/must.h"
#include "coord/core.h"

static int by_share(const void *left, const void *right)
{
    const struct copy *a = left;
    const struct copy *b = right;
    const uint64_t first[] = {a->depot, a->incarnation, a->holding.folder, a->holding.condition};
    const uint64_t second[] = {b->depot, b->incarnation, b->holding.folder, b->holding.condition};
    int order = shares_compare(a->holding.id, b->holding.id);
    for (size_t i = 0; order == 0 && i < COUNT_OF(first); i++)
        order = (first[i] > second[i]) - (first[i] < second[i]);
    return order;
}

static void take(struct coord *coord)
{
    struct copies *census = &coord->census;
    census->items_count = 0;
    EACH_WITH_DISK (node, coord) {
        EACH (depot, node->report, depots) {
            EACH (holding, depot, holdings) {
                if (!share_id_is_valid(holding->id))
                    continue;
                struct copy *copy = APPEND(census, items);
                *copy = (struct copy){*holding, node->incarnation,
                                      (enum depot_kind)(depot - node->report->depots)};
                copy->holding.flaw = NULL;
            }
        }
    }
    if (census->items_count > 0)
        qsort(census->items, census->items_count, sizeof *census->items, by_share);
}

void census_on_report(struct coord *coord, struct node *node)
{
    uint64_t stock = node->state;
    EACH (depot, node->report, depots)
        stock = 31 * stock + codec_digest(&inventory_schema, depot);
    if (stock == node->stock)
        return;
    node->stock = stock;
    take(coord);
    coord->outlook.due_ms = 0;
}

struct copies census_of(const struct coord *coord, struct share_id id)
{
    const struct copies *census = &coord->census;
    uint32_t begin = 0;
    for (uint32_t end = census->items_count; begin < end;) {
        uint32_t middle = begin + (end - begin) / 2;
        if (shares_compare(census->items[middle].holding.id, id) < 0)
            begin = middle + 1;
        else
            end = middle;
    }
    uint32_t end = begin;
    while (end < census->items_count && shares_equal(census->items[end].holding.id, id))
        end++;
    return (struct copies){begin == end ? NULL : census->items + begin, end - begin};
}

const struct inventory *census_depot(const struct coord *coord, const struct node *node,
                                     enum depot_kind kind)
{
    if (node == NULL || !node_is_member(node) || kind >= node->report->depots_count ||
        (kind == DEPOT_VOLUME && node->incarnation != coord->volume.keeper))
        return NULL;
    return &node->report->depots[kind];
}

struct node *census_node(const struct coord *coord, const struct copy *copy)
{
    struct node *node = members_find(coord, copy->incarnation);
    return census_depot(coord, node, copy->depot) == NULL ? NULL : node;
}

bool census_counts(const struct coord *coord, const struct copy *copy,
                   const struct checkpoint *checkpoint)
{
    return copy->holding.condition == COPY_SEALED && census_node(coord, copy) != NULL &&
           files_equal(copy->holding.file, checkpoint->files[copy->holding.id.share]);
}

uint64_t census_holder(const struct coord *coord, const struct checkpoint *checkpoint,
                       uint32_t share, uint64_t preferred)
{
    struct copies copies =
        census_of(coord, (struct share_id){checkpoint->id, share, checkpoint->files_count});
    uint64_t best = 0;
    int best_rank = 0;
    EACH (copy, &copies, items) {
        if (!census_counts(coord, copy, checkpoint))
            continue;
        const struct node *node = census_node(coord, copy);
        /* The way through the coordinator is the slower one. */
        int rank = 1 + 8 * !node->excluded +
                   4 * inventory_is_sound(&node->report->depots[copy->depot]) +
                   2 * (copy->incarnation == preferred) + (node != &coord->archive);
        if (rank > best_rank) {
            best = copy->incarnation;
            best_rank = rank;
        }
    }
    return best;
}

bool census_has_whole(const struct coord *coord, const struct checkpoint *checkpoint)
{
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        if (census_holder(coord, checkpoint, share, 0) == 0)
            return false;
    return true;
}

bool census_is_complete(const struct coord *coord, bool lenient, struct error *why_not)
{
    if (archive_is_expected(coord))
        return FAIL(why_not, "looking through the coordinator's copy of the checkpoints");
    EACH_WITH_DISK (node, coord) {
        for (enum depot_kind kind = 0; kind < volume_depots_expected(coord, node); kind++) {
            const struct inventory *depot = census_depot(coord, node, kind);
            bool failed = depot != NULL && !inventory_is_sound(depot);
            if ((depot == NULL || !depot->scanned) && !(lenient && failed))
                return FAIL(why_not, "waiting for %s to say which checkpoints %s holds%s%s",
                            node->name, kind == DEPOT_NODE ? "it" : "the " VOLUME_NAME,
                            failed ? ": " : "", failed ? depot->problem : "");
        }
    }
    return true;
}

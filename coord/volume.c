/* Which node keeps the --checkpoint-dir. One node writes all of it, so that the copy is complete
 * even where the nodes do not share that folder. */
#include "coord/core.h"

/* After this long with a problem another node tries, since the volume may be mounted there. */
enum { TURN_MS = 60000 };

bool volume_is_kept_by(const struct coord *coord, const struct node *node)
{
    return coord->volume.keeper == 0 ? node->report->depots_count > DEPOT_VOLUME
                                     : node->incarnation == coord->volume.keeper;
}

uint32_t volume_depots_expected(const struct coord *coord, const struct node *node)
{
    return node_is_member(node) ? 1 + (node->incarnation == coord->volume.keeper) : 0;
}

/* Those who stay and are in touch, and of them the servers, which have time to spare. */
static int fitness(const struct coord *coord, const struct node *node, bool in_trouble)
{
    if (!node_is_member(node) || node->message == NULL)
        return 0;
    bool keeps = volume_is_kept_by(coord, node);
    if (in_trouble)
        return 1 + 8 * !node->excluded + 4 * (node->state == NODE_UP) + !keeps;
    return 1 + 8 * !node->excluded + 4 * (node->state == NODE_UP) + 2 * keeps +
           (node->report->workers_count == 0);
}

void volume_advance(struct coord *coord)
{
    struct volume *volume = &coord->volume;
    if (coord->record.volume == NULL || coord->outlook.closed || !members_have_all_reported(coord))
        return;
    struct node *keeper = members_find(coord, volume->keeper);
    const struct inventory *depot = census_depot(coord, keeper, DEPOT_VOLUME);
    if (depot == NULL || inventory_is_sound(depot))
        volume->sound_at_ms = coord->now_ms;
    bool in_trouble = coord->now_ms >= volume->sound_at_ms + TURN_MS;
    struct node *best = NULL;
    int best_fitness = 0;
    uint32_t start = keeper == NULL ? 0 : (uint32_t)(keeper - coord->nodes);
    for (uint32_t i = 0; i < coord->nodes_count; i++) {
        struct node *node = &coord->nodes[(start + i) % coord->nodes_count];
        if (fitness(coord, node, in_trouble) > best_fitness)
            best_fitness = fitness(coord, best = node, in_trouble);
    }
    if (best == keeper)
        return;
    *volume =
        (struct volume){best == NULL ? 0 : best->incarnation, coord->now_ms, coord->now_ms + 1};
    coord->outlook.due_ms = 0;
    if (best != NULL)
        members_guide(coord, best);
}

/* Which node keeps the --checkpoint-dir. One node writes all of it. A folder that only
 * that node sees would go with the node, so at the start each leaves a mark there and looks for the
 * others'. */
#include "common/must.h"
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

struct volume_mark volume_mark(const struct coord *coord)
{
    bool wanted = coord->record.volume != NULL && !coord->options.one_machine &&
                  !coord->volume_is_settled && !job_has_ended(coord->outcome);
    return wanted ? (struct volume_mark){coord->record.volume, coord->random}
                  : (struct volume_mark){0};
}

struct sights {
    uint32_t count[SIGHT_SHARED + 1];
    const struct node *alone, *other;
};

static struct sights gather_sights(const struct coord *coord)
{
    struct sights sights = {0};
    EACH (node, coord, nodes) {
        if (!node_is_member(node))
            continue;
        enum volume_sight sight =
            node->report->mark_token == coord->random ? node->report->volume_sight : SIGHT_UNKNOWN;
        sights.count[sight]++;
        if (sight != SIGHT_HUNG)
            *(sights.alone == NULL && sight == SIGHT_ALONE ? &sights.alone : &sights.other) = node;
    }
    return sights;
}

bool volume_is_checked(const struct coord *coord, struct error *why_not)
{
    return volume_mark(coord).path == NULL || members_up(coord) < 2 ||
           (gather_sights(coord).count[SIGHT_UNKNOWN] == 0 && coord->volume_doubted_ms == 0) ||
           FAIL(why_not, "seeing whether the nodes share the " VOLUME_NAME);
}

/* A job that has run for a while is not ended for a latecomer that lacks the folder. */
static void check_sharing(struct coord *coord)
{
    struct sights sights = gather_sights(coord);
    struct error text;
    coord->volume_is_settled = sights.count[SIGHT_SHARED] > 0;
    bool doubts = !coord->volume_is_settled && sights.count[SIGHT_UNKNOWN] == 0 &&
                  sights.alone != NULL && sights.other != NULL;
    if (!doubts || coord->volume_doubted_ms == 0)
        coord->volume_doubted_ms = doubts ? coord->now_ms : 0;
    /* Each node must have looked again since. */
    EACH (node, coord, nodes)
        doubts &=
            !node_is_member(node) ||
            node->sent_at_ms > coord->volume_doubted_ms + MARK_LOOK_MS + node->report->mark_age_ms;
    if (!doubts)
        return;
    coord->volume_is_settled = true;
    error_set(
        &text,
        "the " VOLUME_NAME " %s is not shared: %s does not see what %s writes there, so that copy "
        "would be lost with one node. Mount one folder on every node, or leave the flag out to "
        "have the copy kept on the coordinator's machine",
        coord->record.volume, sights.other->name, sights.alone->name);
    if (!coord->started) {
        coord_conclude(coord, JOB_FAILED, false, text.text);
    } else if (coord->started_at_ms != 0 &&
               coord->now_ms < coord->started_at_ms + LONG_DEADLINE_MS) {
        must_replace(&coord->failure_after_stop, "%s", text.text);
        coord_request_stop(coord);
    } else {
        coord_event(coord, EVENT_CHECKPOINT_PROBLEM, sights.other->name, NULL, "%s", text.text);
    }
}

void volume_advance(struct coord *coord)
{
    struct volume *volume = &coord->volume;
    if (coord->record.volume == NULL || coord->outlook.closed || !members_have_all_reported(coord))
        return;
    if (volume_mark(coord).path != NULL)
        check_sharing(coord);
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

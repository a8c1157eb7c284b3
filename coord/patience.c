/* Who has kept the others waiting for too long. Life is the heartbeat's business; this is about
 * progress. While nobody has delivered nobody is waiting, so all may pause together. */
#include <stdlib.h>

#include "common/must.h"
#include "coord/core.h"

enum {
    /* The default patience, in times that the middle worker takes to deliver. */
    PACES = 4,
    LEAST_SILENCE_MS = 3 * HEARTBEAT_MS,
    MOST_DOUBLINGS = 20,
};

struct times {
    uint64_t *items;
    uint32_t items_count;
};

static int by_time(const void *a, const void *b)
{
    return (*(const uint64_t *)a > *(const uint64_t *)b) -
           (*(const uint64_t *)a < *(const uint64_t *)b);
}

static void sort(struct times *times)
{
    if (times->items_count > 1)
        qsort(times->items, times->items_count, sizeof *times->items, by_time);
}

/* Of the slot holders, or 0 until one has delivered. A straggler does not move it. */
static uint64_t middle_pace_ms(const struct coord *coord)
{
    struct times paces = {0};
    EACH (node, coord, nodes)
        for (uint32_t i = 0; node_is_member(node) && i < node->report->workers_count; i++)
            if (node->report->workers[i].attendance.pace_ms > 0 &&
                (coord_is_async(coord) || change_has_slots(coord, node, i)))
                *APPEND(&paces, items) = node->report->workers[i].attendance.pace_ms;
    sort(&paces);
    uint64_t middle = paces.items_count == 0 ? 0 : paces.items[(paces.items_count - 1) / 2];
    free(paces.items);
    return min_u64(middle, UINT32_MAX);
}

uint64_t patience_ms(const struct coord *coord)
{
    if (coord->options.patience_ms != 0)
        return coord->options.patience_ms;
    return max_u64(LEAST_PATIENCE_MS, PACES * middle_pace_ms(coord));
}

uint64_t patience_with_silence_ms(const struct coord *coord)
{
    /* A group does not heal, so for it a false alarm costs more than time. */
    if (coord->round.fixed || middle_pace_ms(coord) == 0)
        return SILENCE_MS;
    return min_u64(SILENCE_MS, max_u64(LEAST_SILENCE_MS, patience_ms(coord)));
}

/* A node that lacks the last result has not begun this step, which is no worker's fault. */
static bool is_in_step(const struct coord *coord, const struct node *node)
{
    return node_is_connected(node) && node->report->plan == coord->current.plan.number &&
           node->report->head == coord->head;
}

static uint64_t ago(const struct node *node, uint64_t age_ms)
{
    return node->reported_at_ms - min_u64(node->reported_at_ms, age_ms);
}

static bool is_spare(const struct coord *coord, const struct worker_report *worker)
{
    return worker->admitted && !worker->attendance.away && !worker->attendance.retiring &&
           !worker->attendance.dry && worker->attendance.quiet_ms == 0 &&
           names_equal(worker->applied, worker->holds) && worker->holds.plan != 0 &&
           worker->holds.step == coord->head;
}

struct standing patience_standing(const struct coord *coord)
{
    struct standing standing = {patience_ms(coord), plan_holders(&coord->current.plan)};
    struct times done = {0};
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; is_in_step(coord, node) && i < node->report->workers_count; i++) {
            const struct worker_report *worker = &node->report->workers[i];
            if (!change_has_slots(coord, node, i))
                standing.spare |= standing.holders == 1 && is_spare(coord, worker);
            else if (!worker->attendance.awaited)
                *APPEND(&done, items) = ago(node, worker->attendance.done_ms);
        }
    }
    sort(&done);
    uint32_t half = (standing.holders + 1) / 2;
    standing.done = done.items_count;
    standing.first_done_ms = done.items_count == 0 ? NEVER : done.items[0];
    standing.half_done_ms = done.items_count < max_u64(half, 1) ? NEVER : done.items[half - 1];
    free(done.items);
    return standing;
}

uint64_t patience_deadline(const struct coord *coord, const struct standing *standing,
                           const struct node *node, uint32_t index)
{
    const struct attendance *worker = &node->report->workers[index].attendance;
    if (!is_in_step(coord, node) || !worker->awaited || worker->quiet_ms == 0)
        return NEVER;
    uint64_t quiet_since_ms = ago(node, worker->quiet_ms);
    uint64_t lenient_ms = LENIENCE * standing->patience_ms;
    /* The step may simply be long, so each who takes it over gets twice the time. */
    if (standing->spare)
        return quiet_since_ms + (lenient_ms << (coord->swap_step == coord->head
                                                    ? min_u64(coord->swaps, MOST_DOUBLINGS)
                                                    : 0));
    if (standing->done == 0)
        return NEVER;
    uint64_t deadline = max_u64(quiet_since_ms, standing->first_done_ms) + lenient_ms;
    if (standing->half_done_ms == NEVER || worker->excused)
        return deadline;
    return min_u64(deadline,
                   max_u64(quiet_since_ms, standing->half_done_ms) + standing->patience_ms);
}

bool patience_has_run_out(struct coord *coord)
{
    struct standing standing = patience_standing(coord);
    bool idle = false;
    bool heir = false;
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; is_in_step(coord, node) && i < node->report->workers_count; i++) {
            const struct worker_report *worker = &node->report->workers[i];
            bool holder = change_has_slots(coord, node, i);
            if (coord_is_due(coord, patience_deadline(coord, &standing, node, i)))
                return true;
            bool dry = worker->attendance.dry && coord->head < coord->current.plan.stop_at;
            idle |= holder && (worker->attendance.away || dry);
            heir |= worker->admitted && !dry && !worker->attendance.retiring &&
                    worker->holds.plan != 0 && worker->holds.step == coord->head &&
                    (holder ? !worker->attendance.away
                            : !worker_is_absent(worker, standing.patience_ms));
        }
    }
    return idle && heir;
}

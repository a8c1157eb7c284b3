/* Who has kept the others waiting for too long. Life is the heartbeat's business; this is about
 * progress. While nobody has delivered nobody is waiting, so all may pause together. */
#include <stdlib.h>

#include "common/util/xalloc.h"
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
        for (uint32_t i = 0; node_is_member(node) && i < node->heartbeat->workers_count; i++)
            if (node->heartbeat->workers[i].liveness.pace_ms > 0 &&
                (coord_is_async(coord) || change_has_slots(coord, node, i)))
                *APPEND(&paces, items) = node->heartbeat->workers[i].liveness.pace_ms;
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
    if (coord->generation.fixed || middle_pace_ms(coord) == 0)
        return SILENCE_MS;
    return min_u64(SILENCE_MS, max_u64(LEAST_SILENCE_MS, patience_ms(coord)));
}

/* A node that lacks the last result has not begun this step, which is no worker's fault. */
static bool is_in_step(const struct coord *coord, const struct node *node)
{
    return node_is_connected(node) && node->heartbeat->plan == coord->current.plan.number &&
           node->heartbeat->head == coord->head;
}

static uint64_t ago(const struct node *node, uint64_t age_ms)
{
    return node->last_heartbeat_ms - min_u64(node->last_heartbeat_ms, age_ms);
}

static bool is_spare(const struct coord *coord, const struct worker_heartbeat *worker)
{
    return worker->admitted && !worker->liveness.away && !worker->liveness.retiring &&
           !worker->liveness.dry && worker->liveness.quiet_ms == 0 &&
           versions_equal(worker->applied, worker->holds) && worker->holds.plan != 0 &&
           worker->holds.step == coord->head;
}

struct step_progress stragglers_step_progress(const struct coord *coord)
{
    struct step_progress step_progress = {patience_ms(coord), plan_holders(&coord->current.plan)};
    struct times done = {0};
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; is_in_step(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            if (!change_has_slots(coord, node, i))
                step_progress.spare |= step_progress.holders == 1 && is_spare(coord, worker);
            else if (!worker->liveness.awaited)
                *APPEND(&done, items) = ago(node, worker->liveness.done_ms);
        }
    }
    sort(&done);
    uint32_t half = (step_progress.holders + 1) / 2;
    step_progress.done = done.items_count;
    step_progress.first_done_ms = done.items_count == 0 ? NEVER : done.items[0];
    step_progress.half_done_ms = done.items_count < max_u64(half, 1) ? NEVER : done.items[half - 1];
    free(done.items);
    return step_progress;
}

uint64_t straggler_deadline(const struct coord *coord, const struct step_progress *step_progress,
                            const struct node *node, uint32_t index)
{
    const struct liveness *worker = &node->heartbeat->workers[index].liveness;
    if (!is_in_step(coord, node) || !worker->awaited || worker->quiet_ms == 0)
        return NEVER;
    uint64_t quiet_since_ms = ago(node, worker->quiet_ms);
    uint64_t lenient_ms = LENIENCE * step_progress->patience_ms;
    /* The step may simply be long, so each who takes it over gets twice the time. */
    if (step_progress->spare)
        return quiet_since_ms + (lenient_ms << (coord->swap_step == coord->head
                                                    ? min_u64(coord->swaps, MOST_DOUBLINGS)
                                                    : 0));
    if (step_progress->done == 0)
        return NEVER;
    uint64_t deadline = max_u64(quiet_since_ms, step_progress->first_done_ms) + lenient_ms;
    if (step_progress->half_done_ms == NEVER || worker->has_grace)
        return deadline;
    return min_u64(deadline, max_u64(quiet_since_ms, step_progress->half_done_ms) +
                                 step_progress->patience_ms);
}

bool stragglers_are_overdue(struct coord *coord)
{
    struct step_progress step_progress = stragglers_step_progress(coord);
    bool idle = false;
    bool heir = false;
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; is_in_step(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            bool holder = change_has_slots(coord, node, i);
            if (coord_is_due(coord, straggler_deadline(coord, &step_progress, node, i)))
                return true;
            bool dry = worker->liveness.dry && coord->head < coord->current.plan.stop_at;
            idle |= holder && (worker->liveness.away || dry);
            heir |= worker->admitted && !dry && !worker->liveness.retiring &&
                    worker->holds.plan != 0 && worker->holds.step == coord->head &&
                    (holder ? !worker->liveness.away
                            : !worker_is_absent(worker, step_progress.patience_ms));
        }
    }
    return idle && heir;
}

#include "coord/policy/stragglers.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

enum {
    /* The default patience is this many times what the middle worker takes to deliver. */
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

/* The median time that a training worker takes to deliver, or 0 until one has. A straggler does not
 * move a median. */
static uint64_t middle_pace_ms(const struct coord *coord)
{
    struct times paces = {0};
    EACH (node, &coord->membership, nodes)
        for (uint32_t i = 0; node_is_member(node) && i < node->heartbeat->workers_count; i++)
            if (node->heartbeat->workers[i].liveness.pace_ms > 0 &&
                (!kind_of_job(coord)->lockstep || planned_has_slots(coord, node, i)))
                *APPEND(&paces, items) = node->heartbeat->workers[i].liveness.pace_ms;
    sort(&paces);
    uint64_t middle = paces.items_count == 0 ? 0 : paces.items[(paces.items_count - 1) / 2];
    free(paces.items);
    return min_u64(middle, UINT32_MAX);
}

uint64_t stragglers_patience_ms(const struct coord *coord)
{
    if (coord->options.patience_ms != 0)
        return coord->options.patience_ms;
    return max_u64(LEAST_PATIENCE_MS, PACES * middle_pace_ms(coord));
}

uint64_t stragglers_silence_ms(const struct coord *coord)
{
    /* A group cannot go on without a node, so for it a false alarm costs more than time. */
    if (coord->membership.generation.fixed || middle_pace_ms(coord) == 0)
        return SILENCE_MS;
    return min_u64(SILENCE_MS, max_u64(LEAST_SILENCE_MS, stragglers_patience_ms(coord)));
}

/* A node that lacks the last result has not begun this step, which is no worker's fault. */
static bool is_in_step(const struct coord *coord, const struct node *node)
{
    return node_is_connected(node) && node->heartbeat->plan == coord->change.current.plan.number &&
           node->heartbeat->head == coord->job.head;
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
           worker->holds.step == coord->job.head;
}

struct step_progress stragglers_step_progress(const struct coord *coord)
{
    struct step_progress progress = {stragglers_patience_ms(coord),
                                     planned_holders(&coord->change.current.plan)};
    struct times done = {0};
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; is_in_step(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            if (!planned_has_slots(coord, node, i))
                progress.spare |= progress.holders == 1 && is_spare(coord, worker);
            else if (!worker->liveness.awaited)
                *APPEND(&done, items) = ago(node, worker->liveness.done_ms);
        }
    }
    sort(&done);
    uint32_t half = (progress.holders + 1) / 2;
    progress.done = done.items_count;
    progress.first_done_ms = done.items_count == 0 ? NEVER : done.items[0];
    progress.half_done_ms = done.items_count < max_u64(half, 1) ? NEVER : done.items[half - 1];
    free(done.items);
    return progress;
}

uint64_t stragglers_deadline(const struct coord *coord, const struct step_progress *progress,
                             const struct node *node, uint32_t index)
{
    const struct liveness *worker = &node->heartbeat->workers[index].liveness;
    if (!is_in_step(coord, node) || !worker->awaited || worker->quiet_ms == 0 ||
        coord->job.record.spec.every_rank)
        return NEVER;
    uint64_t quiet_since_ms = ago(node, worker->quiet_ms);
    uint64_t lenient_ms = LENIENCE * progress->patience_ms;
    /* The step may simply be long, so each follower that takes it over gets twice the time. */
    if (progress->spare)
        return quiet_since_ms +
               (lenient_ms << (coord->stragglers.swap_step == coord->job.head
                                   ? min_u64(coord->stragglers.swaps, MOST_DOUBLINGS)
                                   : 0));
    if (progress->done == 0)
        return NEVER;
    uint64_t deadline = max_u64(quiet_since_ms, progress->first_done_ms) + lenient_ms;
    if (progress->half_done_ms == NEVER || worker->has_grace)
        return deadline;
    return min_u64(deadline,
                   max_u64(quiet_since_ms, progress->half_done_ms) + progress->patience_ms);
}

bool stragglers_are_overdue(struct coord *coord)
{
    struct step_progress progress = stragglers_step_progress(coord);
    bool idle = false;
    bool has_successor = false;
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; is_in_step(coord, node) && i < node->heartbeat->workers_count; i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            bool holder = planned_has_slots(coord, node, i);
            if (context_is_due(coord, stragglers_deadline(coord, &progress, node, i)))
                return true;
            bool dry = worker->liveness.dry && coord->job.head < coord->change.current.plan.stop_at;
            bool away = worker->liveness.away && !coord->job.record.spec.every_rank;
            idle |= holder && (away || dry);
            has_successor |=
                worker->admitted && !dry && !worker->liveness.retiring && worker->holds.plan != 0 &&
                worker->holds.step == coord->job.head &&
                (holder ? !worker->liveness.away : !worker_is_absent(worker, progress.patience_ms));
        }
    }
    return idle && has_successor;
}

void stragglers_count_swap(struct coord *coord)
{
    coord->stragglers.swaps =
        coord->stragglers.swap_step == coord->job.head ? coord->stragglers.swaps + 1 : 1;
    coord->stragglers.swap_step = coord->job.head;
}

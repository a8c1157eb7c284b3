/* Steps that crash whoever runs them. Such a step is saved before it can take the last copy of the
 * state with it, and a slot that keeps crashing its worker ends the job. */
#include <stdlib.h>

#include "common/tensor/sampler.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/core.h"

enum { MAX_FAILURES = 3 };

void poison_clear(struct poison *poison)
{
    EACH (failure_count, poison, slots)
        free(failure_count->first_error);
    free(poison->slots);
    *poison = (struct poison){.presave_step = NEVER};
}

static uint32_t count_failure(struct poison *poison, const struct node *node,
                              const struct node_event *node_event)
{
    EACH (failure_count, poison, slots) {
        if (failure_count->step != node_event->blamed.step ||
            failure_count->slot != node_event->blamed.slot)
            continue;
        if (!same_folder(failure_count->node, node->incarnation))
            failure_count->node = 0;
        return ++failure_count->count;
    }
    if (poison->slots_count < MAX_SLOTS)
        *APPEND(poison, slots) =
            (struct failure_count){node_event->blamed.step, node_event->blamed.slot, 1,
                                   node->incarnation, xformat("%s", node_event->error)};
    return 1;
}

void poison_on_node_event(struct coord *coord, const struct node *node,
                          const struct node_event *node_event)
{
    const struct position *where = &node_event->blamed;
    if (!where->in_step || coord->spec_digest == 0 || where->step >= coord->record.spec.total_steps)
        return;
    /* Servers lose nothing in a crash, but the last worker to crash leaves nobody to save them. */
    if (coord_is_async(coord)) {
        if (coord->head > 0)
            schedule_ask(coord, coord->head);
        if (where->in_slot)
            count_failure(&coord->poison, node, node_event);
        return;
    }
    /* After the inner loop, as in a map, it is too late to save. The guard waits for a setback. */
    if (where->step + 1 == coord->head && where->step > 0 &&
        poison_presave_step(coord, coord->head) == NEVER)
        coord->poison.presave_step = where->step;
    if (where->step < coord->head)
        return;
    uint32_t count = where->in_slot ? count_failure(&coord->poison, node, node_event) : 0;
    /* One crash among many workers is not worth a pause, and at step 0 there is nothing to lose. */
    if (where->step > 0 && (count > 1 || plan_holders(&coord->current.plan) <= 2) &&
        where->step != coord->poison.presave_step) {
        coord->poison.presave_step = where->step;
        coord->must_change = true;
    }
}

/* Kills are blamed on no slot, but a step that needs too much memory ends in kills. Once the job
 * resumes right before it, the brokers give up on workers that die without doing a step. */
void poison_on_setback(struct coord *coord, uint64_t base_step)
{
    if (!coord_is_async(coord) && coord->head <= coord->poison.lost_at &&
        poison_presave_step(coord, base_step) == NEVER)
        coord->poison.presave_step = max_u64(coord->head - 1, base_step + 1);
    coord->poison.lost_at = coord->head;
}

uint64_t poison_presave_step(const struct coord *coord, uint64_t base_step)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    uint64_t step = coord->poison.presave_step;
    return step < base_step || (newest != NULL && newest->id.state.step >= step) ? NEVER : step;
}

static const struct failure_count *worst(const struct coord *coord)
{
    const struct failure_count *found = NULL;
    EACH (failure_count, &coord->poison, slots)
        if ((failure_count->step >= coord->head || coord_is_async(coord)) &&
            (found == NULL || failure_count->count > found->count))
            found = failure_count;
    return found;
}

char *poison_describe(const struct coord *coord)
{
    const struct failure_count *failure_count = worst(coord);
    if (failure_count == NULL)
        return NULL;
    return xformat(
        "slot %u of step %" PRIu64 " has failed %u time%s. It holds %s. The first error: %s",
        failure_count->slot, failure_count->step, failure_count->count,
        plural(failure_count->count),
        sampler_describe(&coord->record.spec, failure_count->step, failure_count->slot).text,
        failure_count->first_error);
}

/* Failures on one node may be that node's fault, until another has tried. */
static bool awaits_second_opinion(const struct coord *coord,
                                  const struct failure_count *failure_count)
{
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            if (failure_count->node != 0 && !same_folder(failure_count->node, node->incarnation) &&
                node_is_connected(node) &&
                (worker->holds.plan != 0 || (coord_is_async(coord) && worker->admitted)))
                return true;
    return false;
}

static bool has_failed_too_often(const struct coord *coord)
{
    const struct failure_count *failure_count = worst(coord);
    return failure_count != NULL && failure_count->count >= MAX_FAILURES &&
           !awaits_second_opinion(coord, failure_count);
}

bool poison_is_fatal(const struct coord *coord)
{
    return coord_is_async(coord) && has_failed_too_often(coord);
}

void poison_fail_job(struct coord *coord)
{
    char *reason = poison_describe(coord);
    coord_conclude(coord, JOB_FAILED, false, reason);
    free(reason);
}

void poison_advance(struct coord *coord)
{
    struct poison *poison = &coord->poison;
    const struct failure_count *failure_count = worst(coord);
    if (failure_count == NULL && poison->slots_count > 0 &&
        poison_presave_step(coord, coord->head) == NEVER)
        poison_clear(poison);
    bool disk_fails = coord->phase == PHASE_STEADY && coord->current.pause == PAUSE_BEFORE_POISON &&
                      coord->replication.stuck == coord->current.plan.stop_at &&
                      coord->replication.saving == NEVER;
    /* Training goes on without the save if a disk fails. */
    if (disk_fails) {
        poison->presave_step = NEVER;
        coord->must_change = true;
    }
    if (job_has_ended(coord->outcome) || !has_failed_too_often(coord) ||
        poison_presave_step(coord, coord->head) != NEVER)
        return;
    if (!coord_is_async(coord) || disk_fails)
        poison_fail_job(coord);
    else if (coord->phase == PHASE_STEADY && coord->current.pause == NO_PAUSE)
        coord->must_change = true;
}

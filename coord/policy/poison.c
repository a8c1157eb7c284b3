#include "coord/policy/poison.h"

#include <stdlib.h>

#include "common/tensor/sampler.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/checkpoint/schedule.h"
#include "coord/job/checkpoints.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

enum { MAX_FAILURES = 3 };

void poison_clear(struct poison *poison)
{
    EACH (failures, poison, slots)
        free(failures->first_error);
    free(poison->slots);
    *poison = (struct poison){.presave_step = NEVER};
}

static uint32_t count_failure(struct poison *poison, const struct node *node,
                              const struct node_event *node_event)
{
    EACH (failures, poison, slots) {
        if (failures->step != node_event->blamed.step ||
            !ranges_overlap(failures->slots, node_event->blamed.slots))
            continue;
        /* Passes differ from plan to plan, and the shortest says most about the cause. */
        if (range_length(node_event->blamed.slots) < range_length(failures->slots))
            failures->slots = node_event->blamed.slots;
        failures->on_one_node &= same_folder(failures->node, node->incarnation);
        return ++failures->count;
    }
    if (poison->slots_count < MAX_SLOTS)
        *APPEND(poison, slots) = (struct failure_count){
            node_event->blamed.step,         node_event->blamed.slots, 1, node->incarnation, true,
            xformat("%s", node_event->error)};
    return 1;
}

void poison_on_worker_death(struct coord *coord, const struct node *node,
                            const struct node_event *node_event)
{
    const struct position *where = &node_event->blamed;
    if (!where->in_step || coord->job.spec_digest == 0 ||
        where->step >= coord->job.record.spec.total_steps)
        return;
    /* Servers lose nothing in a crash, but the last worker to crash leaves nobody to save them.
     * With local steps, the job goes past a pass that fails, and tries it again later. */
    if (!kind_of_job(coord)->ordered_steps) {
        if (coord->job.head > 0)
            schedule_ask(coord, coord->job.head);
        if (where->in_slot)
            count_failure(&coord->poison, node, node_event);
        return;
    }
    /* A crash after the inner loop, as in a map, comes too late for a save. The step is saved first
     * only if the job has to go back. */
    if (where->step + 1 == coord->job.head && where->step > 0 &&
        poison_presave_step(coord, coord->job.head) == NEVER)
        coord->poison.presave_step = where->step;
    if (where->step < coord->job.head)
        return;
    uint32_t count = where->in_slot ? count_failure(&coord->poison, node, node_event) : 0;
    /* One crash among many workers is not worth a pause, and at step 0 there is nothing to lose. */
    if (where->step > 0 && (count > 1 || planned_holders(&coord->change.current.plan) <= 2) &&
        where->step != coord->poison.presave_step) {
        coord->poison.presave_step = where->step;
        context_request_change(coord);
    }
}

void poison_on_setback(struct coord *coord, uint64_t base_step)
{
    if (kind_of_job(coord)->ordered_steps && coord->job.head <= coord->poison.lost_at &&
        poison_presave_step(coord, base_step) == NEVER)
        coord->poison.presave_step = max_u64(coord->job.head - 1, base_step + 1);
    coord->poison.lost_at = coord->job.head;
}

uint64_t poison_presave_step(const struct coord *coord, uint64_t base_step)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    uint64_t step = coord->poison.presave_step;
    return step < base_step || (newest != NULL && newest->id.state.step >= step) ? NEVER : step;
}

/* Where steps complete in order, one that the job has passed is no longer suspect. */
static const struct failure_count *worst(const struct coord *coord)
{
    const struct failure_count *found = NULL;
    EACH (failures, &coord->poison, slots)
        if ((failures->step >= coord->job.head || !kind_of_job(coord)->ordered_steps) &&
            (found == NULL || failures->count > found->count))
            found = failures;
    return found;
}

char *poison_describe(const struct coord *coord)
{
    const struct failure_count *failures = worst(coord);
    if (failures == NULL)
        return NULL;
    const struct spec *spec = &coord->job.record.spec;
    struct passes passes = coord->job.record.passes;
    bool is_single = spec_is_indexable(spec) && spec->batch_size > 1 &&
                     sampler_pass_count(spec, passes, failures->step, failures->slots) == 1;
    return xformat("%s of step %" PRIu64
                   " has failed %u time%s. It holds %s%s. The first error: %s",
                   sampler_name_pass(failures->slots).text, failures->step, failures->count,
                   plural(failures->count),
                   sampler_describe(spec, passes, failures->step, failures->slots).text,
                   is_single ? " alone; if the model needs more, as BatchNorm may, set drop_last "
                               "or another micro_batch"
                             : "",
                   failures->first_error);
}

/* Failures on one node may be that node's fault, until another has tried. */
static bool awaits_second_opinion(const struct coord *coord, const struct failure_count *failures)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (failures->on_one_node && !same_folder(failures->node, node->incarnation) &&
                node_is_connected(node) &&
                (worker->holds.plan != 0 ||
                 (kind_of_job(coord)->state_on_servers && worker->admitted)))
                return true;
    return false;
}

static bool has_failed_too_often(const struct coord *coord)
{
    const struct failure_count *failures = worst(coord);
    return failures != NULL && failures->count >= MAX_FAILURES &&
           !awaits_second_opinion(coord, failures);
}

bool poison_is_fatal(const struct coord *coord)
{
    return kind_of_job(coord)->state_on_servers && has_failed_too_often(coord);
}

void poison_fail_job(struct coord *coord)
{
    char *reason = poison_describe(coord);
    lifecycle_conclude(coord, JOB_FAILED, false, reason);
    free(reason);
}

void poison_advance(struct coord *coord)
{
    struct poison *poison = &coord->poison;
    const struct failure_count *failures = worst(coord);
    if (failures == NULL && poison->slots_count > 0 &&
        poison_presave_step(coord, coord->job.head) == NEVER)
        poison_clear(poison);
    bool disk_fails = coord->change.phase == PHASE_STEADY &&
                      coord->change.current.pause == PAUSE_BEFORE_POISON &&
                      coord->replication.stuck == coord->change.current.plan.stop_at &&
                      coord->replication.saving == NEVER;
    /* Training goes on without the save if a disk fails. */
    if (disk_fails) {
        poison->presave_step = NEVER;
        context_request_change(coord);
    }
    if (job_has_ended(coord->job.outcome) || !has_failed_too_often(coord) ||
        poison_presave_step(coord, coord->job.head) != NEVER)
        return;
    if (!kind_of_job(coord)->state_on_servers || disk_fails)
        poison_fail_job(coord);
    else if (coord->change.phase == PHASE_STEADY && coord->change.current.pause == NO_PAUSE)
        context_request_change(coord);
}

/* Steps that crash whoever runs them. Such a step is saved before it can take the last copy of the
 * state with it, and a slot that keeps crashing its worker ends the job. */
#include <stdlib.h>

#include "common/must.h"
#include "common/sampler.h"
#include "common/text.h"
#include "coord/core.h"

enum { MOST_STRIKES = 3 };

void blame_clear(struct blame *blame)
{
    EACH (strikes, blame, slots)
        free(strikes->first_error);
    free(blame->slots);
    *blame = (struct blame){.guard_step = NEVER};
}

static uint32_t strike(struct blame *blame, const struct node *node, const struct note *note)
{
    EACH (strikes, blame, slots) {
        if (strikes->step != note->blamed.step || strikes->slot != note->blamed.slot)
            continue;
        if (!same_folder(strikes->node, node->incarnation))
            strikes->node = 0;
        return ++strikes->count;
    }
    if (blame->slots_count < MAX_SLOTS)
        *APPEND(blame, slots) = (struct strikes){note->blamed.step, note->blamed.slot, 1,
                                                 node->incarnation, must_format("%s", note->error)};
    return 1;
}

void blame_on_note(struct coord *coord, const struct node *node, const struct note *note)
{
    const struct whereabouts *where = &note->blamed;
    if (!where->in_step || coord->spec_digest == 0 || where->step >= coord->record.spec.total_steps)
        return;
    /* Servers lose nothing in a crash, but the last worker to crash leaves nobody to save them. */
    if (coord_is_async(coord)) {
        if (coord->head > 0)
            schedule_ask(coord, coord->head);
        if (where->in_slot)
            strike(&coord->blame, node, note);
        return;
    }
    /* After the inner loop, as in a map, it is too late to save. The guard waits for a setback. */
    if (where->step + 1 == coord->head && where->step > 0 &&
        blame_guard(coord, coord->head) == NEVER)
        coord->blame.guard_step = where->step;
    if (where->step < coord->head)
        return;
    uint32_t count = where->in_slot ? strike(&coord->blame, node, note) : 0;
    /* One crash among many workers is not worth a pause, and at step 0 there is nothing to lose. */
    if (where->step > 0 && (count > 1 || plan_holders(&coord->current.plan) <= 2) &&
        where->step != coord->blame.guard_step) {
        coord->blame.guard_step = where->step;
        coord->must_change = true;
    }
}

/* Kills are blamed on no slot, but a step that needs too much memory ends in kills. Once the job
 * resumes right before it, the brokers give up on workers that die without doing a step. */
void blame_on_setback(struct coord *coord, uint64_t base_step)
{
    if (!coord_is_async(coord) && coord->head <= coord->blame.lost_at &&
        blame_guard(coord, base_step) == NEVER)
        coord->blame.guard_step = max_u64(coord->head - 1, base_step + 1);
    coord->blame.lost_at = coord->head;
}

uint64_t blame_guard(const struct coord *coord, uint64_t base_step)
{
    const struct checkpoint *newest = publish_newest(coord);
    uint64_t step = coord->blame.guard_step;
    return step < base_step || (newest != NULL && newest->id.state.step >= step) ? NEVER : step;
}

static const struct strikes *worst(const struct coord *coord)
{
    const struct strikes *found = NULL;
    EACH (strikes, &coord->blame, slots)
        if ((strikes->step >= coord->head || coord_is_async(coord)) &&
            (found == NULL || strikes->count > found->count))
            found = strikes;
    return found;
}

char *blame_describe(const struct coord *coord)
{
    const struct strikes *strikes = worst(coord);
    if (strikes == NULL)
        return NULL;
    return must_format("slot %u of step %" PRIu64
                       " has failed %u time%s. It holds %s. The first error: %s",
                       strikes->slot, strikes->step, strikes->count, plural(strikes->count),
                       sampler_describe(&coord->record.spec, strikes->step, strikes->slot).text,
                       strikes->first_error);
}

/* Failures on one node may be that node's fault, until another has tried. */
static bool awaits_second_opinion(const struct coord *coord, const struct strikes *strikes)
{
    EACH (node, coord, nodes)
        EACH (worker, node->report, workers)
            if (strikes->node != 0 && !same_folder(strikes->node, node->incarnation) &&
                node_is_connected(node) &&
                (worker->holds.plan != 0 || (coord_is_async(coord) && worker->admitted)))
                return true;
    return false;
}

static bool has_struck_out(const struct coord *coord)
{
    const struct strikes *strikes = worst(coord);
    return strikes != NULL && strikes->count >= MOST_STRIKES &&
           !awaits_second_opinion(coord, strikes);
}

bool blame_is_fatal(const struct coord *coord)
{
    return coord_is_async(coord) && has_struck_out(coord);
}

void blame_fail_job(struct coord *coord)
{
    char *reason = blame_describe(coord);
    coord_conclude(coord, JOB_FAILED, false, reason);
    free(reason);
}

void blame_advance(struct coord *coord)
{
    struct blame *blame = &coord->blame;
    const struct strikes *strikes = worst(coord);
    if (strikes == NULL && blame->slots_count > 0 && blame_guard(coord, coord->head) == NEVER)
        blame_clear(blame);
    bool disk_fails = coord->phase == PHASE_STEADY && coord->current.pause == PAUSE_TO_GUARD &&
                      coord->outlook.stuck == coord->current.plan.stop_at &&
                      coord->outlook.saving == NEVER;
    /* Training goes on without the save if a disk fails. */
    if (disk_fails) {
        blame->guard_step = NEVER;
        coord->must_change = true;
    }
    if (job_has_ended(coord->outcome) || !has_struck_out(coord) ||
        blame_guard(coord, coord->head) != NEVER)
        return;
    if (!coord_is_async(coord) || disk_fails)
        blame_fail_job(coord);
    else if (coord->phase == PHASE_STEADY && coord->current.pause == NO_PAUSE)
        coord->must_change = true;
}

#include "coord/job/checkpoints.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/assert.h"
#include "common/util/xalloc.h"
#include "coord/job/record.h"

const struct checkpoint *checkpoints_newest(const struct coord *coord)
{
    const struct record *record = &coord->job.record;
    return record->checkpoints_count == 0 ? NULL
                                          : &record->checkpoints[record->checkpoints_count - 1];
}

const struct checkpoint *checkpoints_newest_whole(const struct coord *coord)
{
    const struct checkpoint *newest = NULL;
    EACH (checkpoint, &coord->job.record, checkpoints)
        if (checkpoint->gone_since_ms == 0)
            newest = checkpoint;
    return newest;
}

uint64_t checkpoints_saved_step(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    return newest == NULL ? 0 : newest->id.state.step;
}

void checkpoints_free_placements(struct checkpoint *checkpoint)
{
    EACH (placement, checkpoint, placements)
        free((char *)placement->name);
    free(checkpoint->placements);
    checkpoint->placements = NULL;
    checkpoint->placements_count = 0;
}

void checkpoints_set_placements(struct coord *coord, struct checkpoint *checkpoint,
                                const struct checkpoint *found, bool changed)
{
    checkpoints_free_placements(checkpoint);
    checkpoint->placements = found->placements;
    checkpoint->placements_count = found->placements_count;
    if (changed)
        record_revise(coord);
}

static void drop(struct record *record, uint32_t index)
{
    ASSERT(index < record->checkpoints_count);
    struct checkpoint *checkpoint = &record->checkpoints[index];
    checkpoints_free_placements(checkpoint);
    free(checkpoint->files);
    memmove(checkpoint, checkpoint + 1, (--record->checkpoints_count - index) * sizeof *checkpoint);
}

void checkpoints_drop(struct coord *coord, const struct checkpoint *checkpoint)
{
    drop(&coord->job.record, (uint32_t)(checkpoint - coord->job.record.checkpoints));
    record_revise(coord);
}

void checkpoints_clear(struct coord *coord)
{
    while (coord->job.record.checkpoints_count > 0)
        drop(&coord->job.record, coord->job.record.checkpoints_count - 1);
    free(coord->job.record.checkpoints);
}

void checkpoints_withdraw_above(struct coord *coord, uint64_t step)
{
    struct record *record = &coord->job.record;
    while (record->checkpoints_count > 0 && checkpoints_newest(coord)->id.state.step > step)
        drop(record, record->checkpoints_count - 1);
}

struct checkpoint *checkpoints_append(struct coord *coord, const struct checkpoint *checkpoint)
{
    struct record *record = &coord->job.record;
    while (record->checkpoints_count > 0 &&
           checkpoints_newest(coord)->id.state.step >= checkpoint->id.state.step)
        drop(record, record->checkpoints_count - 1);
    struct checkpoint *copy = APPEND(record, checkpoints);
    *copy = (struct checkpoint){
        checkpoint->id, xmemdup(checkpoint->files, checkpoint->files_count, sizeof *copy->files),
        checkpoint->files_count};
    EACH (placement, checkpoint, placements)
        *APPEND(copy, placements) =
            (struct placement){xformat("%s", placement->name), placement->shares};
    return copy;
}

/* Later ones may yet be lost with the nodes' disks, so this one is kept whatever --keep says. */
static const struct checkpoint *newest_in_place(const struct coord *coord)
{
    const struct checkpoint *newest = NULL;
    EACH (checkpoint, &coord->job.record, checkpoints)
        if (context_has_place(coord) && checkpoint_is_on_shared_dir(checkpoint) &&
            !checkpoint->told_gone)
            newest = checkpoint;
    return newest;
}

/* The oldest that is gone, or else the oldest. NULL if each must be kept. */
static const struct checkpoint *first_to_go(const struct coord *coord)
{
    const struct checkpoint *chosen = NULL;
    EACH (checkpoint, &coord->job.record, checkpoints)
        if (checkpoint != checkpoints_newest(coord) && checkpoint != newest_in_place(coord) &&
            (chosen == NULL || (chosen->gone_since_ms == 0 && checkpoint->gone_since_ms != 0)))
            chosen = checkpoint;
    return chosen;
}

void checkpoints_trim(struct coord *coord)
{
    while (coord->job.record.checkpoints_count > max_u64(coord->options.keep, 1) &&
           first_to_go(coord) != NULL)
        checkpoints_drop(coord, first_to_go(coord));
}

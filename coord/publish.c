/* The record's checkpoints, oldest first. Nodes prune only by a list that has been stored. */
#include <stdlib.h>
#include <string.h>

#include "common/must.h"
#include "coord/core.h"

const struct checkpoint *publish_newest(const struct coord *coord)
{
    const struct record *record = &coord->record;
    return record->checkpoints_count == 0 ? NULL
                                          : &record->checkpoints[record->checkpoints_count - 1];
}

const struct checkpoint *publish_newest_whole(const struct coord *coord)
{
    const struct checkpoint *newest = NULL;
    EACH (checkpoint, &coord->record, checkpoints)
        if (checkpoint->gone_since_ms == 0)
            newest = checkpoint;
    return newest;
}

uint64_t publish_saved_step(const struct coord *coord)
{
    const struct checkpoint *newest = publish_newest_whole(coord);
    return newest == NULL ? 0 : newest->id.state.step;
}

void checkpoint_forget_placements(struct checkpoint *checkpoint)
{
    EACH (placement, checkpoint, placements)
        free((char *)placement->name);
    free(checkpoint->placements);
    checkpoint->placements = NULL;
    checkpoint->placements_count = 0;
}

static void drop(struct record *record, uint32_t index)
{
    struct checkpoint *checkpoint = &record->checkpoints[index];
    checkpoint_forget_placements(checkpoint);
    free(checkpoint->files);
    memmove(checkpoint, checkpoint + 1, (--record->checkpoints_count - index) * sizeof *checkpoint);
}

void publish_drop(struct coord *coord, const struct checkpoint *checkpoint)
{
    drop(&coord->record, (uint32_t)(checkpoint - coord->record.checkpoints));
    coord_revise(coord);
}

void publish_clear(struct coord *coord)
{
    while (coord->record.checkpoints_count > 0)
        drop(&coord->record, coord->record.checkpoints_count - 1);
    free(coord->record.checkpoints);
}

void publish_withdraw_above(struct coord *coord, uint64_t step)
{
    struct record *record = &coord->record;
    while (record->checkpoints_count > 0 && publish_newest(coord)->id.state.step > step)
        drop(record, record->checkpoints_count - 1);
}

/* A change of plan can save one state twice. The later takes the place of the earlier. */
struct checkpoint *publish_append(struct coord *coord, const struct checkpoint *checkpoint)
{
    struct record *record = &coord->record;
    while (record->checkpoints_count > 0 &&
           publish_newest(coord)->id.state.step >= checkpoint->id.state.step)
        drop(record, record->checkpoints_count - 1);
    struct checkpoint *copy = APPEND(record, checkpoints);
    *copy = (struct checkpoint){
        checkpoint->id, must_copy(checkpoint->files, checkpoint->files_count, sizeof *copy->files),
        checkpoint->files_count};
    EACH (placement, checkpoint, placements)
        *APPEND(copy, placements) =
            (struct placement){must_format("%s", placement->name), placement->shares};
    return copy;
}

void publish_trim(struct coord *coord)
{
    while (coord->record.checkpoints_count > max_u64(coord->options.keep, 1)) {
        const struct checkpoint *going = coord->record.checkpoints;
        while (going < publish_newest(coord) && going->gone_since_ms == 0)
            going++;
        publish_drop(coord, going == publish_newest(coord) ? coord->record.checkpoints : going);
    }
}

bool publish_knows_series(const struct coord *coord, uint64_t series)
{
    const struct record *record = &coord->record;
    EACH (checkpoint, record, checkpoints)
        if (checkpoint->id.series == series)
            return true;
    return keep_knows(
        &(struct keep){.series = record->series, record->earlier, record->earlier_count}, series);
}

/* What is left of a forgotten series is never pruned, so one without checkpoints goes first. */
void publish_remember_series(struct coord *coord, uint64_t series)
{
    struct record *record = &coord->record;
    uint32_t going = 0;
    EACH (known, record, earlier)
        if (*known == series)
            return;
    if (record->earlier_count == MAX_EARLIER) {
        for (bool used = true; used && going + 1 < MAX_EARLIER; going += used) {
            used = false;
            EACH (checkpoint, record, checkpoints)
                used |= checkpoint->id.series == record->earlier[going];
        }
        memmove(record->earlier + going, record->earlier + going + 1,
                (--record->earlier_count - going) * sizeof series);
    }
    record->earlier[record->earlier_count++] = series;
}

void publish_begin_series(struct coord *coord)
{
    struct record *record = &coord->record;
    uint64_t own_half = ((uint64_t)1 << SERIES_BITS) - 1;
    publish_remember_series(coord, record->series);
    record->series = (record->series & ~own_half) | (coord->random & own_half);
    if (parting_series(record->series) == record->series)
        record->series--;
    coord_revise(coord);
}

void publish(struct coord *coord, const struct checkpoint *checkpoint, const char *shortfall)
{
    uint64_t step = checkpoint->id.state.step;
    const struct checkpoint *newest = publish_newest_whole(coord);
    bool again = newest != NULL && newest->id.state.step == step;
    placements_update(coord, publish_append(coord, checkpoint));
    publish_trim(coord);
    coord_revise(coord);
    schedule_on_publish(coord);
    rollback_on_publish(coord);
    if (!again)
        coord_event(coord, EVENT_CHECKPOINT, NULL, NULL, "saved a checkpoint at step %" PRIu64 "%s",
                    step, shortfall);
}

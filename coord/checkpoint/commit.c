/* The record's checkpoints, oldest first. Nodes prune only by a list that has been stored. */
#include <stdlib.h>
#include <string.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

const struct checkpoint *checkpoints_newest(const struct coord *coord)
{
    const struct record *record = &coord->record;
    return record->checkpoints_count == 0 ? NULL
                                          : &record->checkpoints[record->checkpoints_count - 1];
}

const struct checkpoint *checkpoints_newest_whole(const struct coord *coord)
{
    const struct checkpoint *newest = NULL;
    EACH (checkpoint, &coord->record, checkpoints)
        if (checkpoint->gone_since_ms == 0)
            newest = checkpoint;
    return newest;
}

uint64_t checkpoints_saved_step(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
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

void checkpoints_drop(struct coord *coord, const struct checkpoint *checkpoint)
{
    drop(&coord->record, (uint32_t)(checkpoint - coord->record.checkpoints));
    coord_revise(coord);
}

void checkpoints_clear(struct coord *coord)
{
    while (coord->record.checkpoints_count > 0)
        drop(&coord->record, coord->record.checkpoints_count - 1);
    free(coord->record.checkpoints);
}

void checkpoints_withdraw_above(struct coord *coord, uint64_t step)
{
    struct record *record = &coord->record;
    while (record->checkpoints_count > 0 && checkpoints_newest(coord)->id.state.step > step)
        drop(record, record->checkpoints_count - 1);
}

/* A change of plan can save one state twice. The later takes the place of the earlier. */
struct checkpoint *checkpoints_append(struct coord *coord, const struct checkpoint *checkpoint)
{
    struct record *record = &coord->record;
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

void checkpoints_trim(struct coord *coord)
{
    while (coord->record.checkpoints_count > max_u64(coord->options.keep, 1)) {
        const struct checkpoint *going = coord->record.checkpoints;
        while (going < checkpoints_newest(coord) && going->gone_since_ms == 0)
            going++;
        checkpoints_drop(coord,
                         going == checkpoints_newest(coord) ? coord->record.checkpoints : going);
    }
}

bool knows_run(const struct coord *coord, uint64_t run_id)
{
    const struct record *record = &coord->record;
    EACH (checkpoint, record, checkpoints)
        if (checkpoint->id.run_id == run_id)
            return true;
    return keep_knows(&(struct keep){.run_id = record->run_id,
                                     record->previous_runs,
                                     record->previous_runs_count},
                      run_id);
}

/* What is left of a forgotten series is never pruned, so one without checkpoints goes first. */
void remember_run(struct coord *coord, uint64_t run_id)
{
    struct record *record = &coord->record;
    uint32_t going = 0;
    EACH (known, record, previous_runs)
        if (*known == run_id)
            return;
    if (record->previous_runs_count == MAX_PREVIOUS_RUNS) {
        for (bool used = true; used && going + 1 < MAX_PREVIOUS_RUNS; going += used) {
            used = false;
            EACH (checkpoint, record, checkpoints)
                used |= checkpoint->id.run_id == record->previous_runs[going];
        }
        memmove(record->previous_runs + going, record->previous_runs + going + 1,
                (--record->previous_runs_count - going) * sizeof run_id);
    }
    record->previous_runs[record->previous_runs_count++] = run_id;
}

void begin_run(struct coord *coord)
{
    struct record *record = &coord->record;
    uint64_t own_half = ((uint64_t)1 << RUN_ID_BITS) - 1;
    remember_run(coord, record->run_id);
    record->run_id = (record->run_id & ~own_half) | (coord->random & own_half);
    if (exit_save_run_id(record->run_id) == record->run_id)
        record->run_id--;
    coord_revise(coord);
}

void commit_checkpoint(struct coord *coord, const struct checkpoint *checkpoint,
                       const char *shortfall)
{
    uint64_t step = checkpoint->id.state.step;
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    bool again = newest != NULL && newest->id.state.step == step;
    placements_update(coord, checkpoints_append(coord, checkpoint));
    checkpoints_trim(coord);
    coord_revise(coord);
    schedule_on_commit(coord);
    rollback_on_commit(coord);
    if (!again)
        coord_event(coord, EVENT_CHECKPOINT, NULL, NULL, "saved a checkpoint at step %" PRIu64 "%s",
                    step, shortfall);
}

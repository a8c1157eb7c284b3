#include "coord/job/runs.h"

#include <string.h>

#include "coord/job/record.h"

bool runs_contain(const struct coord *coord, uint64_t run_id)
{
    const struct record *record = &coord->job.record;
    EACH (checkpoint, record, checkpoints)
        if (checkpoint->id.run_id == run_id)
            return true;
    return keep_knows(&(struct keep){.run_id = record->run_id,
                                     record->previous_runs,
                                     record->previous_runs_count},
                      run_id);
}

void runs_remember(struct coord *coord, uint64_t run_id)
{
    struct record *record = &coord->job.record;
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

void runs_begin(struct coord *coord)
{
    struct record *record = &coord->job.record;
    uint64_t own_half = ((uint64_t)1 << RUN_ID_BITS) - 1;
    runs_remember(coord, record->run_id);
    record->run_id = (record->run_id & ~own_half) | (coord->random & own_half);
    if (exit_save_run_id(record->run_id) == record->run_id)
        record->run_id--;
    record_revise(coord);
}

void runs_adopt(struct coord *coord, uint64_t run_id)
{
    if (same_job(coord->job.record.run_id, run_id))
        runs_remember(coord, coord->job.record.run_id);
    coord->job.record.run_id = run_id;
}

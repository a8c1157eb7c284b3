/* Counts the samples of a sharded stream, in either mode, and never looks past a batch. */
#include <paceline.h>
#include <signal.h>

#include "script.h"

enum { SHARDS = 7, LONGEST = 60, EPOCHS = 2 };

static const uint64_t lengths[SHARDS] = {60, 0, 13, 32, 1, 45, 24};

/* Returns whether the sample is there. */
static bool read_at(pace_job *job, const pace_position *at)
{
    bool found = at->sample < lengths[at->shard];
    pace_shard_report(job, at->shard, found ? at->sample + 1 : lengths[at->shard], !found);
    return found;
}

static void count_batch(pace_job *job, const pace_batch *batch)
{
    double seen[SHARDS][LONGEST] = {0};
    pace_position at = PACE_POSITION_INIT;
    uint32_t count = 0;
    while (count < batch->count && pace_reader_locate(job, batch->epoch, batch->slot,
                                                      batch->offset + count, &at) == PACE_OK) {
        if (!read_at(job, &at))
            continue;
        seen[at.shard][at.sample] += 1 + 10 * (double)batch->epoch;
        count++;
    }
    pace_backward(job, 0, count);
    pace_add(job, 0, seen);
}

static pace_status next_step(pace_job *job, pace_step *step)
{
    pace_position at = PACE_POSITION_INIT;
    pace_status status;
    while ((status = pace_next_step(job, step)) == PACE_READ_AHEAD &&
           pace_reader_wanted(job, &at) == PACE_OK)
        read_at(job, &at);
    return status;
}

int main(void)
{
    static double counts[SHARDS][LONGEST];
    const uint64_t shape[] = {SHARDS, LONGEST};
    pace_options options = PACE_OPTIONS_INIT;
    options.shards = SHARDS;
    options.batch_size = 8;
    options.micro_batch = 2;
    options.epochs = EPOCHS;
    pace_job *job;
    pace_job_new(&options, &job);
    pace_segment_add(job, "counts", PACE_TOTAL, PACE_F64, 2, shape, NULL);
    pace_state_add_tensor(job, "counts", PACE_F64, 2, shape, counts);
    pace_parameter parameter = PACE_PARAMETER_INIT;
    parameter.values = counts;
    pace_parameter_set(job, 0, &parameter);

    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    while ((status = next_step(job, &step)) == PACE_OK) {
        while (pace_next_batch(job, &batch) == PACE_OK) {
            if (cue("KILL", step.number) && first_time("kill"))
                raise(SIGKILL);
            dawdle();
            count_batch(job, &batch);
        }
        pace_update(job);
        if (cue("PAUSE", step.number))
            pace_job_pause(job);
    }
    if (status == PACE_END) {
        FILE *final = open_final();
        for (int i = 0; i < SHARDS * LONGEST; i++)
            fprintf(final, "%c%g", i == 0 ? '[' : ',', counts[i / LONGEST][i % LONGEST]);
        fputs("]", final);
        fclose(final);
    }
    fputs(pace_job_error(job), stderr);
    pace_job_free(job);
    return status < 0;
}

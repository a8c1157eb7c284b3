/* slots SAMPLES BATCH_SIZE MICRO_BATCH STEPS SEED SHUFFLE prints each slot's samples on a line. */
#include <inttypes.h>
#include <paceline.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    if (argc != 7)
        return 2;
    pace_options options = PACE_OPTIONS_INIT;
    options.samples = strtoull(argv[1], NULL, 10);
    options.batch_size = (uint32_t)strtoul(argv[2], NULL, 10);
    options.micro_batch = (uint32_t)strtoul(argv[3], NULL, 10);
    options.steps = strtoull(argv[4], NULL, 10);
    options.seed = strtoull(argv[5], NULL, 10);
    options.in_order = argv[6][0] == '0';
    pace_job *job;
    pace_job_new(&options, &job);
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_status status;
    while ((status = pace_next_step(job, &step)) == PACE_OK)
        while (pace_next_batch(job, &batch) == PACE_OK)
            for (uint32_t i = 0; i < batch.count; i++)
                printf("%" PRIu64 "%c", batch.indices[i], i + 1 < batch.count ? ' ' : '\n');
    pace_job_free(job);
    return status != PACE_END;
}

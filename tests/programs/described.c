/* A job that counts its steps, for tests of starting again. Its length and micro_batch come from
 * its arguments, as a script's would, and it ignores the others. */
#include <paceline.h>
#include <stdlib.h>
#include <string.h>

#include "script.h"

enum { SAMPLES = 40, BATCH = 8 };

static int64_t steps_done;

/* The number in `NAME VALUE` or `NAME=VALUE`. */
static uint64_t argument(char **words, const char *name, uint64_t otherwise)
{
    size_t length = strlen(name);
    for (char **word = words + 1; *word != NULL; word++)
        if (strncmp(*word, name, length) == 0)
            return strtoull((*word)[length] == '=' ? *word + length + 1 : word[1], NULL, 10);
    return otherwise;
}

static void describe(pace_job *job, pace_topic topic, const char *name, const char *variable)
{
    if (getenv(variable) != NULL)
        pace_job_describe(job, topic, name, getenv(variable));
}

static void say_if_leader(const pace_job *job, const char *when)
{
    if (pace_job_is_leader(job))
        printf("%s leads %s, with %lld steps\n", pace_job_name(job), when, (long long)steps_done);
    fflush(stdout);
}

static void fail_on_cue(pace_job *job, const char *name, uint64_t number)
{
    if (cue(name, number))
        exit(pace_job_fail(job, "the loop is wrong") == PACE_OK ? 1 : 9);
}

/* Returns false to leave the loop. */
static bool take_step(pace_job *job, uint64_t number, bool is_stream)
{
    pace_batch batch = PACE_BATCH_INIT;
    pace_result result = PACE_RESULT_INIT;
    /* Its batches are all alike, so it is always at its position. */
    if (is_stream && !setting("NEVER_SEEKS", 0))
        pace_job_position(job);
    while (pace_next_batch(job, &batch) == PACE_OK) {
        fail_on_cue(job, "FAIL_IN_SLOT", number);
        hold_on_cue(number);
        if (cue("TYPO_IN_SLOT", number))
            exit(3);
        pace_backward(job, 1, 1);
        pace_add(job, 0, &(float){1});
    }
    pace_step_result(job, &result);
    steps_done += !result.discarded;
    if (cue("CRASH", number) && first_time("crashed"))
        exit(3);
    if (cue("END", number))
        pace_job_stop(job);
    if (cue("PAUSE", number))
        pace_job_pause(job);
    if (is_stream && cue("DRY", number))
        pace_job_run_dry(job);
    if (cue("LEADER_LEAVES", 0) && number >= 3 && pace_job_is_leader(job))
        return false;
    return !cue("LEAVE", number);
}

int main(int count, char **words)
{
    bool is_stream = setting("STREAM", 0);
    pace_options options = {sizeof options, .stream = is_stream};
    if (!is_stream) {
        options.samples = setting("SAMPLES", SAMPLES);
        options.batch_size = BATCH;
        options.micro_batch = (uint32_t)argument(words, "--micro", 1);
        options.epochs = count > 1 && words[1][0] != '-'
                             ? strtoull(words[1], NULL, 10)
                             : argument(words, "--epochs", setting("EPOCHS", 2));
    }
    float weight = 0;
    pace_job *job;
    pace_job_new(&options, &job);
    pace_segment_add(job, "weight", PACE_GRADIENT, PACE_F32, 0, NULL, NULL);
    if (setting("BUFFER", 0))
        pace_segment_add(job, "buffer", PACE_TOTAL, PACE_F64, 0, NULL, NULL);
    pace_state_add_tensor(job, "model/weight", PACE_F32, 0, NULL, &weight);
    pace_state_add_tensor(job, "steps", PACE_I64, 0, NULL, &steps_done);
    describe(job, PACE_SETTING, "lr", cue("ODD", 0) ? "TEST_ODD_LR" : "TEST_LR");
    describe(job, PACE_SCHEDULE, "T_max", "TEST_T_MAX");
    describe(job, PACE_DATA, "data", cue("ODD", 0) ? "TEST_ODD_DATA" : "TEST_DATA");
    say_if_leader(job, "before the loop");
    fail_on_cue(job, "FAIL_FIRST", 0);
    if (cue("CRASH_FIRST", 0) && first_time("crashed"))
        return 3;

    pace_step step = PACE_STEP_INIT;
    pace_status status;
    while ((status = pace_next_step(job, &step)) == PACE_OK &&
           take_step(job, step.number, is_stream))
        continue;
    if (status == PACE_OK)
        pace_job_leave(job, true);
    fail_on_cue(job, "FAIL_LAST", 0);
    say_if_leader(job, pace_job_is_finished(job) ? "at the finish" : "after the loop");
    pace_job_free(job);
    return status < 0;
}

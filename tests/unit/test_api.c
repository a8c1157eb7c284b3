/* The public step loop, run alone, against values worked out by hand. */
#include <math.h>
#include <paceline.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/suites.h"

static pace_job *job;
static float weight_of_model;
static pace_step step = PACE_STEP_INIT;
static pace_batch batch = PACE_BATCH_INIT;
static pace_result result = PACE_RESULT_INIT;

/* Five samples in slots of 2, 2 and 1. */
static void make_job(void)
{
    pace_options options = {sizeof options,   .samples = 5, .batch_size = 6,
                            .micro_batch = 2, .epochs = 2,  .in_order = true};
    unsetenv("PACELINE_BROKER");
    ck_assert_int_eq(pace_job_new(&options, &job), PACE_OK);
    ck_assert_int_eq(pace_state_add_tensor(job, "weight", PACE_F32, 0, NULL, &weight_of_model),
                     PACE_OK);
}

static void free_job(void)
{
    pace_job_free(job);
}

static uint32_t segment(pace_role role, pace_dtype dtype, uint64_t length)
{
    static char name[] = "a";
    uint32_t id = 0;
    name[0]++;
    ck_assert_int_eq(pace_segment_add(job, name, role, dtype, 1, &length, &id), PACE_OK);
    return id;
}

static void end_inner_loop(void)
{
    ck_assert_int_eq(pace_next_batch(job, &batch), PACE_END);
    ck_assert_int_eq(pace_step_result(job, &result), PACE_OK);
}

static void next_batch(double loss, double weight)
{
    ck_assert_int_eq(pace_next_batch(job, &batch), PACE_OK);
    ck_assert_int_eq(pace_backward(job, loss, weight), PACE_OK);
}

START_TEST(each_role_is_combined_as_stated)
{
    setenv("PACELINE_EXACT", _i == 0 ? "0" : "1", 1);
    uint32_t gradient = segment(PACE_GRADIENT, PACE_F64, 1);
    uint32_t unused = segment(PACE_GRADIENT, PACE_F32, 1);
    uint32_t average = segment(PACE_AVERAGE, PACE_F32, 1);
    uint32_t unchanged = segment(PACE_AVERAGE, PACE_F32, 1);
    uint32_t maximum = segment(PACE_MAXIMUM, PACE_I32, 1);
    uint32_t total = segment(PACE_TOTAL, PACE_F64, 1);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
    next_batch(2, 1);
    pace_add(job, gradient, &(double){4});
    pace_backward(job, 2, 1);
    pace_add(job, gradient, &(double){4});
    pace_add(job, maximum, &(int32_t){-7});
    next_batch(8, 3);
    pace_add(job, gradient, &(double){16});
    pace_add(job, average, &(float){5});
    pace_add(job, total, &(double){10});
    next_batch(NAN, 0);
    ck_assert(batch.slot == 2 && batch.count == 1 && batch.indices[0] == 4);
    pace_add(job, gradient, &(double){NAN});
    pace_add(job, unused, &(float){NAN});
    pace_add(job, total, &(double){1});
    pace_add(job, maximum, &(int32_t){-5});
    end_inner_loop();

    double wide;
    float narrow = 0.1F;
    int32_t integer;
    bool touched;
    ck_assert(result.loss == (4 + 24) / 4.0 && result.weight == 4 && !result.discarded);
    ck_assert(pace_read(job, gradient, &wide, &touched) == PACE_OK && touched &&
              wide == (8 + 48) / 4.0);
    ck_assert(pace_read(job, unchanged, &narrow, &touched) == PACE_OK && !touched &&
              narrow == 0.1F);
    ck_assert(pace_read(job, unused, &narrow, &touched) == PACE_OK && !touched && narrow == 0);
    ck_assert(pace_read(job, average, &narrow, &touched) == PACE_OK && touched && narrow == 5);
    ck_assert(pace_read(job, maximum, &integer, &touched) == PACE_OK && touched && integer == -5);
    ck_assert(pace_read(job, total, &wide, &touched) == PACE_OK && touched && wide == 11);
}
END_TEST

/* 60000 times its weight is far beyond what a float16 can hold. */
START_TEST(halves_are_weighted_in_float32)
{
    const uint16_t large = _i == 0 ? 0x7b53 : 0x476a;
    uint16_t mean = 0;
    segment(PACE_GRADIENT, _i == 0 ? PACE_F16 : PACE_BF16, 1);
    pace_next_step(job, &step);
    for (int slot = 0; slot < 3; slot++) {
        next_batch(1, 1000);
        pace_add(job, 0, &large);
    }
    end_inner_loop();
    pace_read(job, 0, &mean, NULL);
    ck_assert_uint_eq(mean, large);
}
END_TEST

START_TEST(sparse_rows_add_up_and_come_back_sparse)
{
    setenv("PACELINE_EXACT", _i == 0 ? "0" : "1", 1);
    ck_assert_int_eq(
        pace_segment_add(job, "t", PACE_SPARSE_GRADIENT, PACE_F32, 2, (uint64_t[]){4, 2}, NULL),
        PACE_OK);
    pace_next_step(job, &step);
    next_batch(1, 1);
    pace_add_rows(job, 0, 3, (uint64_t[]){3, 1, 3}, (float[]){1, 2, 4, 8, 3, 2});
    ck_assert_int_eq(pace_next_batch(job, &batch), PACE_OK);
    next_batch(1, 3);
    pace_add_rows(job, 0, 1, (uint64_t[]){1}, (float[]){4, 4});
    end_inner_loop();
    uint64_t rows[2];
    float values[8] = {0};
    size_t count;
    ck_assert(pace_read_rows(job, 0, 0, NULL, NULL, &count) == PACE_OK && count == 2);
    ck_assert(pace_read_rows(job, 0, 2, rows, values, &count) == PACE_OK && rows[0] == 1 &&
              rows[1] == 3);
    ck_assert(values[0] == 4 && values[1] == 5 && values[2] == 1 && values[3] == 1);
    pace_read(job, 0, values, NULL);
    const float whole[] = {0, 0, 4, 5, 0, 0, 1, 1};
    for (size_t i = 0; i < COUNT_OF(whole); i++)
        ck_assert_float_eq(values[i], whole[i]);
}
END_TEST

START_TEST(the_loop_ends_after_its_epochs_or_a_stop)
{
    uint64_t steps = 0;
    for (; pace_next_step(job, &step) == PACE_OK; steps++) {
        ck_assert(step.number == steps && step.epoch == steps && step.index == 0 &&
                  step.ends_epoch);
        while (pace_next_batch(job, &batch) == PACE_OK)
            continue;
        end_inner_loop();
        ck_assert(isnan(result.loss) && result.weight == 0);
        if (_i == 2)
            pace_job_leave(job, true);
        if (_i > 0)
            pace_job_stop(job);
    }
    ck_assert_uint_eq(steps, _i > 0 ? 1 : 2);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_END);
    ck_assert(pace_job_is_leader(job));
    ck_assert(pace_job_is_finished(job) == (_i == 0));
}
END_TEST

static const char *misuse(int which)
{
    float value = 0;
    segment(PACE_GRADIENT, PACE_F32, 1);
    segment(PACE_SPARSE_GRADIENT, PACE_F32, 1);
    pace_state_add_tensor(job, "a/b", PACE_F32, 0, NULL, &value);
    if (which >= 6) {
        pace_next_step(job, &step);
        pace_next_batch(job, &batch);
    }
    if (which >= 11)
        pace_backward(job, 1, 1);
    switch (which) {
    case 0:
        pace_next_batch(job, &batch);
        return "no step is open";
    case 1:
        pace_segment_add(job, "i", PACE_GRADIENT, PACE_I32, 0, NULL, NULL);
        return "needs F32";
    case 2:
        pace_segment_add(job, "h", PACE_GRADIENT, PACE_F32, 2, (uint64_t[]){1ULL << 40, 1ULL << 40},
                         NULL);
        return "too large";
    case 3:
        pace_state_add_tensor(job, "a/b", PACE_F32, 0, NULL, &value);
        return "already has that key";
    case 4:
        pace_state_add_tensor(job, "a/b/c", PACE_F32, 0, NULL, &value);
        return "its parent is not";
    case 5:
        pace_next_step(job, &(pace_step){0});
        return "_INIT";
    case 6:
        pace_next_step(job, &step);
        return "the last step is unfinished";
    case 7:
        pace_add(job, 0, &value);
        return "call pace_backward() first";
    case 8:
        pace_read(job, 0, &value, NULL);
        return "there is no result";
    case 9:
        pace_backward(job, 1, NAN);
        return "must be 0 or more";
    case 10:
        pace_segment_add(job, "late", PACE_GRADIENT, PACE_F32, 0, NULL, NULL);
        return "before the first step";
    case 11:
        pace_add(job, 2, &value);
        return "there is no segment 2";
    case 12:
        pace_add(job, 1, &value);
        return "is sparse";
    case 13:
        pace_add_rows(job, 1, 1, (uint64_t[]){1}, &value);
        return "no row 1";
    case 14:
        pace_add(job, 0, NULL);
        return "is NULL";
    default:
        pace_backward(job, 1, 2);
        return "the weights 1 and 2";
    }
}

START_TEST(a_name_may_reach_its_limit_and_no_further)
{
    char name[257] = {0};
    memset(name, 'n', 255);
    ck_assert_int_eq(pace_segment_add(job, name, PACE_GRADIENT, PACE_F32, 0, NULL, NULL), PACE_OK);
    name[255] = 'n';
    ck_assert_int_eq(pace_segment_add(job, name, PACE_GRADIENT, PACE_F32, 0, NULL, NULL),
                     PACE_INVALID);
    assert_contains(pace_job_error(job), "is over 255 bytes; shorten it");
}
END_TEST

START_TEST(tensors_may_reach_their_limit_and_no_further)
{
    for (int i = 0; i < 32768 + _i; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        pace_segment_add(job, name, PACE_GRADIENT, PACE_F32, 0, NULL, NULL);
    }
    ck_assert_int_eq(pace_next_step(job, &step), _i == 0 ? PACE_OK : PACE_INVALID);
    if (_i > 0)
        assert_contains(pace_job_error(job), "32769 tensors, and the limit is 32768");
}
END_TEST

START_TEST(a_misuse_is_named_and_is_final)
{
    const char *expected = misuse(_i);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_INVALID);
    assert_contains(pace_job_error(job), expected);
}
END_TEST

START_TEST(a_job_needs_a_state_and_distinct_segments)
{
    pace_state_clear(job);
    for (int i = 0; i <= _i; i++)
        pace_segment_add(job, "twin", PACE_GRADIENT, PACE_F32, 0, NULL, NULL);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_INVALID);
    assert_contains(pace_job_error(job), _i == 0 ? "has no state" : "already a segment twin");
}
END_TEST

START_TEST(wrong_options_are_named)
{
    static const struct {
        pace_options options;
        const char *error;
    } cases[] = {
        {{sizeof(pace_options), 0, 4, 0, 1}, "the data has 0 samples"},
        {{sizeof(pace_options), 9, 0, 0, 1}, "batch_size is 0"},
        {{sizeof(pace_options), 9, 4, 5, 1}, "micro_batch is 5"},
        {{sizeof(pace_options), 9, 4, 0, 0}, "give epochs or steps"},
        {{sizeof(pace_options), 9, 4, 0, UINT64_MAX}, "over 2^46 steps"},
        {{sizeof(pace_options), 3, 4, 0, 1, .drop_last = true}, "drop_last leaves nothing"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        pace_job *wrong;
        ck_assert_int_eq(pace_job_new(&cases[i].options, &wrong), PACE_INVALID);
        assert_contains(pace_job_error(wrong), cases[i].error);
        pace_job_free(wrong);
    }
}
END_TEST

START_TEST(structs_of_other_versions_work)
{
    struct {
        pace_options options;
        uint64_t newer;
    } longer = {{sizeof longer, 9, 4, 0, 1}, 0};
    pace_job *other;
    ck_assert_int_eq(pace_job_new(&longer.options, &other), PACE_OK);
    pace_step shorter = {offsetof(pace_step, seed), 99, .seed = 5};
    ck_assert_int_eq(pace_next_step(other, &shorter), PACE_OK);
    ck_assert(shorter.number == 0 && shorter.seed == 5 &&
              shorter.size == offsetof(pace_step, seed));
    pace_job_free(other);
    longer.newer = 1;
    ck_assert_int_eq(pace_job_new(&longer.options, &other), PACE_INVALID);
    pace_job_free(other);
}
END_TEST

START_TEST(a_forked_child_cannot_use_the_job)
{
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(pace_next_step(job, &step) == PACE_INVALID ? 0 : 1);
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
}
END_TEST

/* Runs the next step, whose gradient is the mean of its slots' numbers. Returns that. */
static float run_step(uint32_t gradient)
{
    float mean = 0;
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
    while (pace_next_batch(job, &batch) == PACE_OK) {
        pace_backward(job, 1, 1);
        pace_add(job, gradient, &(float){(float)batch.slot});
    }
    ck_assert_int_eq(pace_read(job, gradient, &mean, NULL), PACE_OK);
    return mean;
}

START_TEST(a_step_that_is_left_before_it_is_applied_comes_again)
{
    setenv("PACELINE_EXACT", _i == 0 ? "0" : "1", 1);
    uint32_t gradient = segment(PACE_GRADIENT, PACE_F32, 1);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
    next_batch(1, 1);
    pace_add(job, gradient, &(float){1000});
    ck_assert_int_eq(pace_job_leave(job, true), PACE_OK);
    ck_assert(run_step(gradient) == 1 && step.number == 0 && !step.replaying);
    ck_assert_int_eq(pace_job_leave(job, false), PACE_OK);
    ck_assert_int_eq(pace_job_leave(job, false), PACE_OK);
    ck_assert(run_step(gradient) == 1 && step.number == 0 && step.replaying);
    ck_assert_int_eq(pace_job_leave(job, true), PACE_OK);
    ck_assert(run_step(gradient) == 1 && step.number == 1);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_END);
}
END_TEST

START_TEST(a_map_gives_each_calls_bytes)
{
    const void *value;
    size_t size;
    ck_assert_int_eq(pace_map_begin(job, (uint32_t)_i), PACE_OK);
    for (uint32_t index; pace_map_next(job, &index) == PACE_OK;)
        for (uint32_t k = 0; k < index; k++)
            pace_map_put(job, "a", 2);
    for (uint32_t i = 0; i < (uint32_t)_i; i++) {
        ck_assert_int_eq(pace_map_get(job, i, &value, &size), PACE_OK);
        ck_assert(size == 2 * (size_t)i && (uintptr_t)value % 8 == 0 &&
                  memcmp(value, "a\0a\0a", size) == 0);
    }
    ck_assert_str_eq(pace_job_error(job), "");
    ck_assert_int_eq(pace_map_get(job, (uint32_t)_i, &value, &size), PACE_INVALID);
}
END_TEST

START_TEST(gathered_bytes_come_back_by_slot_whatever_their_weight)
{
    setenv("PACELINE_EXACT", _i == 0 ? "0" : "1", 1);
    uint32_t notes = 0;
    ck_assert_int_eq(pace_segment_add(job, "notes", PACE_GATHERED, PACE_U8, 0, NULL, &notes),
                     PACE_OK);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
    next_batch(1, 1);
    ck_assert_int_eq(pace_add_bytes(job, notes, "first", 5), PACE_OK);
    next_batch(1, 1);
    next_batch(1, 0);
    ck_assert_int_eq(pace_add_bytes(job, notes, "the last", 8), PACE_OK);
    end_inner_loop();
    uint32_t slot = 0;
    const void *data = NULL;
    size_t size = 0;
    ck_assert_int_eq(pace_read_bytes(job, notes, &slot, &data, &size), PACE_OK);
    ck_assert(slot == 0 && size == 5);
    ck_assert_mem_eq(data, "first", 5);
    slot++;
    ck_assert_int_eq(pace_read_bytes(job, notes, &slot, &data, &size), PACE_OK);
    ck_assert(slot == 2 && size == 8);
    ck_assert_mem_eq(data, "the last", 8);
    slot++;
    ck_assert_int_eq(pace_read_bytes(job, notes, &slot, &data, &size), PACE_END);
}

START_TEST(a_misused_map_is_named)
{
    static const char *const causes[] = {"over 65536",
                                         "no map is open",
                                         "inside the inner loop",
                                         "no call of a map is running",
                                         "a map is unfinished",
                                         "no finished map",
                                         "over 4 MiB"};
    static const char megabyte[1 << 20];
    const void *value;
    uint32_t index;
    if (_i == 2)
        pace_next_step(job, &step);
    if (_i != 1)
        pace_map_begin(job, _i == 0 ? 65537 : 5);
    if (_i == 3)
        pace_map_put(job, "", 1);
    if (_i == 4)
        pace_next_step(job, &step);
    if (_i == 5)
        pace_map_get(job, 0, &value, NULL);
    while (pace_map_next(job, &index) == PACE_OK)
        pace_map_put(job, megabyte, sizeof megabyte);
    assert_contains(pace_job_error(job), causes[_i]);
}
END_TEST

START_TEST(a_peek_gives_the_slot_that_the_loop_will)
{
    pace_batch peeked = PACE_BATCH_INIT;
    ck_assert_int_eq(pace_peek_batch(job, 1, 2, &peeked), PACE_OK);
    ck_assert(peeked.epoch == 1 && peeked.count == 1);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
    ck_assert_int_eq(pace_peek_batch(job, 0, 3, &peeked), PACE_END);
    ck_assert_int_eq(pace_peek_batch(job, 2, 0, &peeked), PACE_END);
    ck_assert_int_eq(pace_peek_batch(job, 0, 1, &peeked), PACE_OK);
    next_batch(1, 1);
    ck_assert(batch.first_slot == 0 && batch.end_slot == 3 && batch.seed != peeked.seed);
    next_batch(1, 1);
    ck_assert(batch.seed == peeked.seed && peeked.count == 2 && peeked.indices[1] == 3);
}
END_TEST

START_TEST(a_stream_has_one_batch_a_step_until_it_runs_dry)
{
    pace_options options = {sizeof options, .stream = true};
    uint64_t before, after;
    free_job();
    ck_assert_int_eq(pace_job_new(&options, &job), PACE_OK);
    pace_state_add_tensor(job, "weight", PACE_F32, 0, NULL, &weight_of_model);
    segment(PACE_GRADIENT, PACE_F32, 1);
    ck_assert_int_eq(pace_state_digest(job, &before), PACE_OK);
    for (uint64_t number = 0; number < 3; number++) {
        ck_assert(pace_next_step(job, &step) == PACE_OK && step.number == number);
        next_batch(2, 7);
        end_inner_loop();
        ck_assert(result.counted && result.loss == 2 && result.weight == 7);
        weight_of_model++;
    }
    ck_assert(pace_state_digest(job, &after) == PACE_OK && after != before);
    ck_assert_int_eq(pace_job_run_dry(job), PACE_OK);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_END);
    ck_assert(pace_job_is_finished(job) && pace_job_total_steps(job) == 0);
}
END_TEST

void add_api_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, make_job, free_job);
    tcase_add_loop_test(tests, each_role_is_combined_as_stated, 0, 2);
    tcase_add_loop_test(tests, halves_are_weighted_in_float32, 0, 2);
    tcase_add_loop_test(tests, sparse_rows_add_up_and_come_back_sparse, 0, 2);
    tcase_add_loop_test(tests, the_loop_ends_after_its_epochs_or_a_stop, 0, 3);
    tcase_add_test(tests, a_name_may_reach_its_limit_and_no_further);
    tcase_add_loop_test(tests, tensors_may_reach_their_limit_and_no_further, 0, 2);
    tcase_add_loop_test(tests, a_misuse_is_named_and_is_final, 0, 16);
    tcase_add_loop_test(tests, a_job_needs_a_state_and_distinct_segments, 0, 2);
    tcase_add_loop_test(tests, a_step_that_is_left_before_it_is_applied_comes_again, 0, 2);
    tcase_add_loop_test(tests, a_map_gives_each_calls_bytes, 0, 5);
    tcase_add_loop_test(tests, gathered_bytes_come_back_by_slot_whatever_their_weight, 0, 2);
    tcase_add_loop_test(tests, a_misused_map_is_named, 0, 7);
    tcase_add_test(tests, a_peek_gives_the_slot_that_the_loop_will);
    tcase_add_test(tests, a_stream_has_one_batch_a_step_until_it_runs_dry);
    tcase_add_test(tests, wrong_options_are_named);
    tcase_add_test(tests, structs_of_other_versions_work);
    tcase_add_test(tests, a_forked_child_cannot_use_the_job);
}

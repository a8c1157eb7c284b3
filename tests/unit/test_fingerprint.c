/* Telling damage from rounding by two fingerprints. */
#include <math.h>

#include "common/must.h"
#include "tests/unit/suites.h"
#include "worker/job.h"
#include "worker/state_check.h"

static const uint64_t sizes[] = {1, 2, 3, 8, 64, 300, 768, 2048, 4096, 8192, 100000};

static struct check check_of(float *values, uint64_t count)
{
    struct check check = {0};
    struct error error;
    pace_options options = PACE_OPTIONS_INIT;
    pace_job *job;
    options.samples = options.batch_size = options.epochs = 1;
    ck_assert_int_eq(pace_job_new(&options, &job), PACE_OK);
    ck_assert_int_eq(pace_state_add_tensor(job, "w", PACE_F32, 1, &count, values), PACE_OK);
    ck_assert(check_state(&job->state, &job->spec, NULL, &check, &error));
    pace_job_free(job);
    return check;
}

static bool is_damage(uint64_t count, float (*change)(float value, uint64_t index))
{
    float *values = must_alloc(count, sizeof *values);
    for (uint64_t i = 0; i < count; i++)
        values[i] = 1.2F + sinf((float)i) / 10;
    struct check before = check_of(values, count);
    for (uint64_t i = 0; i < count; i++)
        values[i] = change(values[i], i);
    struct check after = check_of(values, count);
    ck_assert_uint_ne(before.fingerprint.digest, after.fingerprint.digest);
    bool damage = fingerprint_damage(&before.fingerprint, &after.fingerprint, 10, false) != NULL;
    arena_free(before.arena);
    arena_free(after.arena);
    free(values);
    return damage;
}

static float shift_all(float value, uint64_t index)
{
    (void)index;
    return value + 0.25F;
}

static float negate_first(float value, uint64_t index)
{
    return index == 0 ? -value : value;
}

static float round_up_all(float value, uint64_t index)
{
    (void)index;
    return nextafterf(value, INFINITY);
}

START_TEST(equal_changes_do_not_cancel_and_rounding_is_no_damage)
{
    ck_assert(is_damage(sizes[_i], shift_all));
    ck_assert(is_damage(sizes[_i], negate_first));
    ck_assert(!is_damage(sizes[_i], round_up_all));
}
END_TEST

void add_fingerprint_tests(TCase *tests)
{
    tcase_add_loop_test(tests, equal_changes_do_not_cancel_and_rounding_is_no_damage, 0,
                        COUNT_OF(sizes));
}

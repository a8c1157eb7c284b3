/* Telling damage from rounding by two fingerprints. */
#include <math.h>

#include "common/util/xalloc.h"
#include "tests/unit/suites.h"
#include "worker/api/job.h"
#include "worker/state/fingerprint.h"

static const uint64_t sizes[] = {1, 2, 3, 8, 64, 300, 768, 2048, 4096, 8192, 100000};

static pace_job *new_job(void)
{
    pace_options options = PACE_OPTIONS_INIT;
    pace_job *job;
    options.samples = options.batch_size = options.epochs = 1;
    ck_assert_int_eq(pace_job_new(&options, &job), PACE_OK);
    return job;
}

static struct check check_of(float *values, uint64_t count)
{
    struct check check = {.fingerprint.order.kind = CHECK_WHOLE};
    struct error error;
    pace_job *job = new_job();
    ck_assert_int_eq(pace_state_add_tensor(job, "w", PACE_F32, 1, &count, values), PACE_OK);
    ck_assert(check_state(&job->state, &job->spec, NULL, &check, &error));
    pace_job_free(job);
    return check;
}

static bool is_damage(uint64_t count, float (*change)(float value, uint64_t index))
{
    float *values = xcalloc(count, sizeof *values);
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

static uint64_t digest_of(float *values, uint64_t count)
{
    struct check check = check_of(values, count);
    arena_free(check.arena);
    return check.fingerprint.digest;
}

/* Among equal values, and at distances that put both in one lane, page or block. */
START_TEST(two_changes_that_cancel_in_a_sum_change_the_digest)
{
    enum { COUNT = 40000 };
    static const size_t distances[] = {1, 2, 16, 1024, 16384};
    struct chance chance = {(uint64_t)_i};
    float *values = xcalloc(COUNT, sizeof *values);
    size_t distance = distances[_i % COUNT_OF(distances)];
    size_t at = chance_in(&chance, 0, COUNT - distance - 1);
    uint64_t zeros = digest_of(values, COUNT);
    values[at] = values[at + distance] = -0.0F;
    ck_assert_uint_ne(digest_of(values, COUNT), zeros);
    values[at] = 1;
    uint64_t before = digest_of(values, COUNT);
    values[at] = -0.0F;
    values[at + distance] = 1;
    ck_assert_uint_ne(digest_of(values, COUNT), before);
    free(values);
}
END_TEST

/* Large enough to be copied past the cache, with tensors at odd places in the share. */
START_TEST(a_share_that_is_filled_during_a_check_is_the_plain_copy)
{
    struct chance chance = {(uint64_t)_i};
    uint64_t counts[] = {chance_in(&chance, 1, 9000),
                         2 * STREAM_FROM + chance_in(&chance, 1, 99999),
                         chance_in(&chance, 1, 99999)};
    uint8_t *bytes = xcalloc(counts[1] + 64, 1);
    for (size_t i = 0; i < counts[1] + 64; i++)
        bytes[i] = (uint8_t)(i % 251);
    pace_job *job = new_job();
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        ck_assert_int_eq(pace_state_add_tensor(job, (char[]){(char)('a' + i), '\0'}, PACE_U8, 1,
                                               &counts[i], bytes + 7 * i),
                         PACE_OK);
    struct pool pool = {0};
    struct snapshot shares[2];
    struct span wholes[2];
    struct check check = {.fingerprint.order.kind = CHECK_WHOLE};
    struct error error;
    for (size_t i = 0; i < 2; i++) {
        ck_assert(
            state_begin_snapshot(&job->state, _i % 2, 2, 0, &pool, &shares[i], &wholes[i], &error));
        memset(span_bytes(shares[i].bytes), 0xff, shares[i].bytes.size);
    }
    state_fill_snapshot(&job->state, &shares[0]);
    ck_assert(check_state(&job->state, &job->spec, &shares[1], &check, &error));
    ck_assert(memcmp(span_bytes(wholes[0]), span_bytes(wholes[1]), wholes[0].size) == 0);
    span_drop(&wholes[0]);
    span_drop(&wholes[1]);
    pool_clear(&pool);
    arena_free(check.arena);
    pace_job_free(job);
    free(bytes);
}
END_TEST

void add_fingerprint_tests(TCase *tests)
{
    tcase_add_loop_test(tests, two_changes_that_cancel_in_a_sum_change_the_digest, 0, 50);
    tcase_add_loop_test(tests, a_share_that_is_filled_during_a_check_is_the_plain_copy, 0, 6);
    tcase_add_loop_test(tests, equal_changes_do_not_cancel_and_rounding_is_no_damage, 0,
                        COUNT_OF(sizes));
}

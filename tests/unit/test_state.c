/* Finding a state's entries. A search through all of them would not end within the time limit. */
#include <paceline.h>
#include <stdio.h>

#include "common/util/xalloc.h"
#include "tests/support/snapshot.h"
#include "tests/unit/suites.h"
#include "worker/state/state.h"

enum { MANY = 500000 };

static struct error error;

/* Even items have an index, and odd ones a key. */
static uint32_t add_item(struct state *state, int64_t number, int64_t *value)
{
    char key[32];
    snprintf(key, sizeof key, "item %" PRId64, number);
    struct entry entry = {ENTRY_INT, .key = key, .text = ""};
    if (number % 2 == 0)
        entry = (struct entry){ENTRY_INT, .indexed = true, .key = "", .index = number, .text = ""};
    return state_add(state, &entry, value, &error);
}

START_TEST(a_long_state_loads_into_one_of_another_order)
{
    int64_t *given = xcalloc(MANY, sizeof *given);
    int64_t *taken = xcalloc(MANY, sizeof *taken);
    struct state from = {0};
    struct state into = {0};
    bool added = true;
    for (int64_t i = 0; i < MANY; i++) {
        given[i] = 3 * i;
        added = added && add_item(&from, i, &given[i]) == i + 1 &&
                add_item(&into, MANY - 1 - i, &taken[MANY - 1 - i]) == i + 1;
    }
    ck_assert_msg(added, "%s", error.text);
    ck_assert_uint_eq(add_item(&from, 7, given), 0);
    assert_contains(error.text, "already has that key");

    struct pool pool = {0};
    struct span copy;
    struct incoming incoming = {0};
    ck_assert(state_snapshot(&from, 0, 1, &pool, &copy, &error));
    ck_assert(incoming_add(&incoming, copy, true, &error));
    ck_assert(state_load(&into, &incoming, &error));
    ck_assert_int_eq(memcmp(given, taken, MANY * sizeof *given), 0);
    incoming_clear(&incoming);
    span_drop(&copy);
    pool_clear(&pool);
    state_clear(&from);
    state_clear(&into);
    free(given);
    free(taken);
}
END_TEST

START_TEST(many_tensors_are_added_by_their_paths)
{
    float *values = xcalloc(MANY, sizeof *values);
    pace_job *job;
    pace_options options = {sizeof options, .samples = 1, .batch_size = 1, .epochs = 1};
    unsetenv("PACELINE_BROKER");
    pace_status status = pace_job_new(&options, &job);
    for (int i = 0; status == PACE_OK && i < MANY; i++) {
        char path[32];
        snprintf(path, sizeof path, "layers/%d/weight", i);
        status = pace_state_add_tensor(job, path, PACE_F32, 0, NULL, &values[i]);
    }
    ck_assert_int_eq(status, PACE_OK);
    ck_assert_int_eq(pace_state_add_tensor(job, "layers/9/weight", PACE_F32, 0, NULL, values),
                     PACE_INVALID);
    pace_job_free(job);
    free(values);
}
END_TEST

static struct entry tensor(int64_t index, uint64_t *length)
{
    return (struct entry){ENTRY_TENSOR, .indexed = true,    .key = "",       .index = index,
                          .text = "",   .dtype = DTYPE_F32, .shape = length, .shape_count = 1};
}

START_TEST(a_twin_is_the_first_with_that_data_and_shape_that_is_still_there)
{
    float data[2] = {0};
    uint64_t lengths[] = {1, 2};
    struct entry one = tensor(0, &lengths[0]);
    struct entry two = tensor(1, &lengths[1]);
    struct state state = {0};
    ck_assert_uint_eq(state_find_twin(&state, &one, data), 0);
    ck_assert_uint_eq(state_add(&state, &one, data, &error), 1);
    for (int turn = 0; turn < 100; turn++) {
        ck_assert_uint_eq(state_find_twin(&state, &two, data), 0);
        ck_assert_uint_eq(state_find(&state, 0, &two), 0);
        uint32_t id = state_add(&state, &two, data, &error);
        ck_assert_uint_eq(state_find_twin(&state, &two, data), id);
        state_remove_last(&state);
        struct entry again = tensor(turn + 2, &lengths[0]);
        ck_assert_uint_eq(state_add(&state, &again, data, &error), id);
        ck_assert_uint_eq(state_find_twin(&state, &one, data), 1);
    }
    ck_assert_uint_eq(state_find_twin(&state, &one, data + 1), 0);
    state_clear(&state);
}
END_TEST

void add_state_tests(TCase *tests)
{
    tcase_add_test(tests, a_long_state_loads_into_one_of_another_order);
    tcase_add_test(tests, many_tensors_are_added_by_their_paths);
    tcase_add_test(tests, a_twin_is_the_first_with_that_data_and_shape_that_is_still_there);
}

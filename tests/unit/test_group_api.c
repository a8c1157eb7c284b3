/* A group's public calls, run alone. */
#include <paceline.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/unit/suites.h"

static pace_group *group;
static pace_task *task;

static void make_group(void)
{
    unsetenv("PACELINE_BROKER");
    unsetenv("PACELINE_GPU");
    task = NULL;
    ck_assert_int_eq(pace_group_new(&group), PACE_OK);
}

static void free_group(void)
{
    pace_group_free(group);
    pace_task_free(task);
}

START_TEST(the_input_is_read_at_the_call)
{
    pace_buffer *buffer;
    ck_assert_int_eq(pace_buffer_new(group, 2 * sizeof(double), &buffer), PACE_OK);
    double *values = pace_buffer_data(buffer);
    values[1] = 7;
    ck_assert_int_eq(pace_allreduce(group, values, NULL, 2, PACE_F64, (pace_op)_i, &task), PACE_OK);
    ck_assert_ptr_null(pace_task_data(task));
    values[1] = 8;
    pace_buffer_free(buffer);
    ck_assert_int_eq(pace_task_wait(task, 0), PACE_OK);
    ck_assert_mem_eq(pace_task_data(task), ((double[]){0, 7}), 2 * sizeof(double));
    ck_assert_str_eq(pace_task_error(task), "");
}
END_TEST

START_TEST(complex_numbers_have_a_mean)
{
    const double values[] = {1, 2, 3, 4};
    ck_assert_int_eq(pace_allreduce(group, values, NULL, 2, PACE_C128, PACE_MEAN, &task), PACE_OK);
    ck_assert_int_eq(pace_task_wait(task, 0), PACE_OK);
    ck_assert_mem_eq(pace_task_data(task), values, sizeof values);
}
END_TEST

static pace_status misuse(int which)
{
    int32_t value = 0;
    const uint64_t counts[] = {1, 2};
    switch (which) {
    case 0:
        return pace_allreduce(group, NULL, &value, 1, PACE_I32, PACE_SUM, &task);
    case 1:
        return pace_barrier(group, NULL);
    case 2:
        return pace_allreduce(group, &value, &value, 1, (pace_dtype)99, PACE_SUM, &task);
    case 3:
        return pace_allreduce(group, &value, &value, 1, PACE_I32, (pace_op)-1, &task);
    case 4:
        return pace_allreduce(group, &value, &value, 1, PACE_I32, PACE_MEAN, &task);
    case 5:
        return pace_allreduce(group, &value, &value, 1, PACE_F32, PACE_XOR, &task);
    case 6:
        return pace_allgather(group, &value, &value, SIZE_MAX / 2, PACE_I32, &task);
    case 7:
        return pace_alltoallv(group, &value, counts, &value, NULL, PACE_I32, &task);
    case 8:
        return pace_alltoallv(group, &value, counts, &value, counts + 1, PACE_I32, &task);
    case 9:
        return pace_allreduce(group, &value, &value, 0, PACE_C64, PACE_PRODUCT, &task);
    case 10:
        return pace_allreduce(group, &value, &value, 1, PACE_F8_E8M0, PACE_SUM, &task);
    case 11:
        return pace_allreduce(group, &value, &value, SIZE_MAX / 2 + 1, PACE_C128, PACE_SUM, &task);
    default:
        return pace_receive(group, &value, 1, PACE_I32, PACE_ANY_RANK, 0, &task);
    }
}

START_TEST(a_misuse_is_named_and_the_group_goes_on)
{
    ck_assert_int_eq(misuse(_i), PACE_INVALID);
    ck_assert_ptr_null(task);
    ck_assert_str_ne(pace_group_error(group), "");
    ck_assert_int_eq(pace_barrier(group, &task), PACE_OK);
    ck_assert_int_eq(pace_task_wait(task, PACE_FOREVER), PACE_OK);
}
END_TEST

START_TEST(null_handles_are_refused)
{
    pace_buffer *buffer;
    ck_assert_int_eq(pace_group_new(NULL), PACE_INVALID);
    ck_assert_int_eq(pace_alltoall(NULL, NULL, NULL, 0, PACE_U8, &task), PACE_INVALID);
    ck_assert_int_eq(pace_buffer_new(NULL, 1, &buffer), PACE_INVALID);
    ck_assert_int_eq(pace_task_wait(task, 0), PACE_INVALID);
    ck_assert(pace_task_data(task) == NULL && pace_buffer_data(buffer) == NULL);
    assert_contains(pace_task_error(task), "see pace_group_error()");
}
END_TEST

START_TEST(a_forked_child_cannot_use_the_group)
{
    int status;
    ck_assert_int_eq(pace_barrier(group, &task), PACE_OK);
    pid_t child = fork();
    if (child == 0)
        _exit(pace_task_wait(task, 0) != PACE_INVALID ||
              pace_barrier(group, &task) != PACE_INVALID ||
              strstr(pace_group_error(group), "forked") == NULL);
    ck_assert(waitpid(child, &status, 0) == child && status == 0);
    ck_assert_int_eq(pace_task_wait(task, 0), PACE_OK);
}
END_TEST

void add_group_api_tests(TCase *tests)
{
    tcase_add_checked_fixture(tests, make_group, free_group);
    tcase_add_loop_test(tests, the_input_is_read_at_the_call, PACE_SUM, PACE_AND);
    tcase_add_loop_test(tests, a_misuse_is_named_and_the_group_goes_on, 0, 13);
    tcase_add_test(tests, complex_numbers_have_a_mean);
    tcase_add_test(tests, null_handles_are_refused);
    tcase_add_test(tests, a_forked_child_cannot_use_the_group);
}

/* Curves, their tables, and the text that people get to see. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/curves.h"
#include "common/folder.h"
#include "common/must.h"
#include "common/text.h"
#include "coord/database.h"
#include "tests/unit/suites.h"

static double total_of(const struct curve *curve)
{
    double total = 0;
    for (uint32_t i = 0; i < curve->points_count; i++) {
        ck_assert(i == 0 || curve->points[i - 1].step < curve->points[i].step);
        total += curve->points[i].value * (double)curve->points[i].count;
    }
    return total;
}

START_TEST(a_curve_keeps_its_bound_its_order_and_its_total)
{
    struct chance chance = {(uint64_t)_i};
    struct curves curves = {chance_in(&chance, 4, 40), 1};
    uint64_t newest = 0;
    double total = 0;
    for (int i = 0; i < 2000; i++) {
        uint64_t step = chance_percent(&chance, 20) ? chance_in(&chance, 0, (uint32_t)newest)
                                                    : newest + chance_in(&chance, 0, 50);
        struct point point = {step, chance_in(&chance, 0, 99), chance_in(&chance, 1, 3)};
        ck_assert(curves_add(&curves, "a", true, point));
        newest = max_u64(newest, step);
        total += point.value * (double)point.count;
        const struct curve *curve = curves.items;
        ck_assert_uint_le(curve->points_count, curves.most_points);
        ck_assert_uint_eq(curve->points[curve->points_count - 1].step, newest);
    }
    ck_assert_double_eq_tol(total_of(curves.items), total, 1e-6);
    curves_clear(&curves);
}
END_TEST

START_TEST(what_cannot_be_drawn_is_left_out)
{
    struct curves curves = {4, 1};
    curves_add(&curves, "a", true, (struct point){1, NAN, 1});
    curves_add(&curves, "a", true, (struct point){1, INFINITY, 1});
    curves_add(&curves, "a", true, (struct point){1, 1, 0});
    curves_add(&curves, "a", true, (struct point){UINT64_MAX, 1, 1});
    curves_add(&curves, "", true, (struct point){1, 1, 1});
    curves_add(&curves, "\xff", true, (struct point){1, 1, 1});
    ck_assert_uint_eq(curves.items_count, 0);
    ck_assert(curves_add(&curves, CURVE_LOSS, true, (struct point){1, 1, 1}));
    ck_assert(curves_add(&curves, CURVE_LOSS, false, (struct point){1, 2, 1}));
    ck_assert(!curves_add(&curves, "b", true, (struct point){1, 1, 1}));
    ck_assert_double_eq(curves_find(&curves, CURVE_LOSS, false)->points->value, 2);
    curves_clear(&curves);
}
END_TEST

static char folder[] = "/tmp/paceline-measures-XXXXXX";
static struct database *database;
static struct error error;

static void open_database(void)
{
    database = must(database_open(must(mkdtemp(folder)), true, &error));
}

static struct history close_database(struct arena *arena)
{
    struct history history;
    ck_assert(database_read_history(database, WHOLE_HISTORY, &history, arena, &error));
    database_close(database);
    unlink(path_format("%s/" DATABASE_FILE, folder).text);
    unlink(path_format("%s/" DATABASE_FILE "-wal", folder).text);
    unlink(path_format("%s/" DATABASE_FILE "-shm", folder).text);
    rmdir(folder);
    return history;
}

static void store(struct message message)
{
    ck_assert_msg(database_write(database, &message, &error), "%s", error.text);
}

START_TEST(the_stored_curve_is_the_live_one_over_a_million_steps_and_rollbacks)
{
    struct chance chance = {1};
    struct curves curves = {JOB_CURVE_POINTS, 1};
    struct arena *arena = must(arena_new());
    open_database();
    for (uint64_t step = 1; step <= 1000000; step++) {
        curves_add(&curves, "a", true, (struct point){step, (double)step, 1});
        if (chance_in(&chance, 0, 50000) == 0)
            curves_cut(&curves, step -= min_u64(step, chance_in(&chance, 0, 9000)));
        if (chance_in(&chance, 0, 5000) == 0 || step == 1000000)
            store((struct message){MSG_CURVE, .curve = curve_take_changes(curves.items)});
    }
    const struct curve *stored = close_database(arena).curves;
    ck_assert_uint_eq(stored->points_count, curves.items->points_count);
    ck_assert(stored->points_count >= JOB_CURVE_POINTS / 2 &&
              stored->points_count <= JOB_CURVE_POINTS);
    ck_assert_mem_eq(stored->points, curves.items->points,
                     stored->points_count * sizeof *stored->points);
    ck_assert_double_eq(stored->points[stored->points_count - 1].value, 1000000);
    curves_clear(&curves);
    arena_free(arena);
}
END_TEST

START_TEST(only_the_latest_changes_of_state_are_stored)
{
    enum { MANY = 25000 };
    struct arena *arena = must(arena_new());
    struct message *shifts = must_alloc(MANY, sizeof *shifts);
    for (int i = 0; i < MANY; i++)
        shifts[i] = (struct message){MSG_SHIFT, .shift = {i, "a.0"},
                                     .next = i + 1 < MANY ? &shifts[i + 1] : NULL};
    open_database();
    ck_assert(database_write(database, shifts, &error));
    struct history history = close_database(arena);
    ck_assert_uint_eq(history.shifts_count, 20000);
    ck_assert_double_eq(history.shifts[history.shifts_count - 1].time, MANY - 1);
    free(shifts);
    arena_free(arena);
}
END_TEST

START_TEST(tamed_text_cannot_steer_a_terminal)
{
    static const char *const cases[][2] = {
        {"\033[2Jplain\a", "?[2Jplain?"},
        {"one\ntwo\tthree\r", "one two three?"},
        {"\x7f|\xc2\x9b|\x9b", "?|?|?"},
        {"caf\xc3\xa9 \xe6\x97\xa5 \xf0\x9f\x99\x82", "caf\xc3\xa9 \xe6\x97\xa5 \xf0\x9f\x99\x82"},
        {"\xe2\x80\xae|\xe2\x80\xac", "?|?"},
        {"cut \xe6\x97", "cut ??"},
        {NULL, ""},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        struct tamed tamed = text_tamed(cases[i][0]);
        ck_assert_str_eq(tamed.text, cases[i][1]);
    }
}
END_TEST

void add_measures_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_curve_keeps_its_bound_its_order_and_its_total, 0, 20);
    tcase_add_test(tests, what_cannot_be_drawn_is_left_out);
    tcase_add_test(tests, the_stored_curve_is_the_live_one_over_a_million_steps_and_rollbacks);
    tcase_add_test(tests, only_the_latest_changes_of_state_are_stored);
    tcase_add_test(tests, tamed_text_cannot_steer_a_terminal);
}

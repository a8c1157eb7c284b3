/* Time series, their tables, and the text that people get to see. */
#include <math.h>
#include <stdio.h>
#include <unistd.h>

#include "common/os/folder.h"
#include "common/proto/time_series.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/database/database.h"
#include "tests/unit/suites.h"

static double total_of(const struct time_series *time_series)
{
    double total = 0;
    for (uint32_t i = 0; i < time_series->points_count; i++) {
        ck_assert(i == 0 || time_series->points[i - 1].step < time_series->points[i].step);
        total += time_series->points[i].value * (double)time_series->points[i].count;
    }
    return total;
}

START_TEST(a_time_series_keeps_its_bound_its_order_and_its_total)
{
    struct chance chance = {(uint64_t)_i};
    struct series_list series_list = {chance_in(&chance, 4, 40), 1};
    uint64_t newest = 0;
    double total = 0;
    for (int i = 0; i < 2000; i++) {
        uint64_t step = chance_percent(&chance, 20) ? chance_in(&chance, 0, (uint32_t)newest)
                                                    : newest + chance_in(&chance, 0, 50);
        struct point point = {step, chance_in(&chance, 0, 99), chance_in(&chance, 1, 3)};
        ck_assert(series_add(&series_list, "a", true, point));
        newest = max_u64(newest, step);
        total += point.value * (double)point.count;
        const struct time_series *time_series = series_list.items;
        ck_assert_uint_le(time_series->points_count, series_list.most_points);
        ck_assert_uint_eq(time_series->points[time_series->points_count - 1].step, newest);
    }
    ck_assert_double_eq_tol(total_of(series_list.items), total, 1e-6);
    series_clear(&series_list);
}
END_TEST

START_TEST(what_cannot_be_drawn_is_left_out)
{
    struct series_list series_list = {4, 1};
    series_add(&series_list, "a", true, (struct point){1, NAN, 1});
    series_add(&series_list, "a", true, (struct point){1, INFINITY, 1});
    series_add(&series_list, "a", true, (struct point){1, 1, 0});
    series_add(&series_list, "a", true, (struct point){UINT64_MAX, 1, 1});
    series_add(&series_list, "", true, (struct point){1, 1, 1});
    series_add(&series_list, "\xff", true, (struct point){1, 1, 1});
    ck_assert_uint_eq(series_list.items_count, 0);
    ck_assert(series_add(&series_list, SERIES_LOSS, true, (struct point){1, 1, 1}));
    ck_assert(series_add(&series_list, SERIES_LOSS, false, (struct point){1, 2, 1}));
    ck_assert(!series_add(&series_list, "b", true, (struct point){1, 1, 1}));
    ck_assert_double_eq(series_find(&series_list, SERIES_LOSS, false)->points->value, 2);
    series_clear(&series_list);
}
END_TEST

static char folder[] = "/tmp/paceline-measures-XXXXXX";
static struct database *database;
static struct error error;

static void open_database(void)
{
    database = or_abort(database_open(or_abort(mkdtemp(folder)), true, &error));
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

START_TEST(the_stored_time_series_is_the_live_one_over_a_million_steps_and_rollbacks)
{
    struct chance chance = {1};
    struct series_list series_list = {JOB_TIME_SERIES_POINTS, 1};
    struct arena *arena = or_abort(arena_new());
    open_database();
    for (uint64_t step = 1; step <= 1000000; step++) {
        series_add(&series_list, "a", true, (struct point){step, (double)step, 1});
        if (chance_in(&chance, 0, 50000) == 0)
            series_cut(&series_list, step -= min_u64(step, chance_in(&chance, 0, 9000)));
        if (chance_in(&chance, 0, 5000) == 0 || step == 1000000)
            store((struct message){MSG_TIME_SERIES,
                                   .time_series = time_series_take_changes(series_list.items)});
    }
    const struct time_series *stored = close_database(arena).series_list;
    ck_assert_uint_eq(stored->points_count, series_list.items->points_count);
    ck_assert(stored->points_count >= JOB_TIME_SERIES_POINTS / 2 &&
              stored->points_count <= JOB_TIME_SERIES_POINTS);
    ck_assert_mem_eq(stored->points, series_list.items->points,
                     stored->points_count * sizeof *stored->points);
    ck_assert_double_eq(stored->points[stored->points_count - 1].value, 1000000);
    series_clear(&series_list);
    arena_free(arena);
}
END_TEST

START_TEST(only_the_latest_changes_of_state_are_stored)
{
    enum { MANY = 25000 };
    struct arena *arena = or_abort(arena_new());
    struct message *state_changes = xcalloc(MANY, sizeof *state_changes);
    for (int i = 0; i < MANY; i++)
        state_changes[i] = (struct message){MSG_STATE_CHANGE, .state_change = {i, "a.0"},
                                            .next = i + 1 < MANY ? &state_changes[i + 1] : NULL};
    open_database();
    ck_assert(database_write(database, state_changes, &error));
    struct history history = close_database(arena);
    ck_assert_uint_eq(history.state_changes_count, 20000);
    ck_assert_double_eq(history.state_changes[history.state_changes_count - 1].time, MANY - 1);
    free(state_changes);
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
        struct sanitized sanitized = text_sanitized(cases[i][0]);
        ck_assert_str_eq(sanitized.text, cases[i][1]);
    }
}
END_TEST

void add_metrics_tests(TCase *tests)
{
    tcase_add_loop_test(tests, a_time_series_keeps_its_bound_its_order_and_its_total, 0, 20);
    tcase_add_test(tests, what_cannot_be_drawn_is_left_out);
    tcase_add_test(tests,
                   the_stored_time_series_is_the_live_one_over_a_million_steps_and_rollbacks);
    tcase_add_test(tests, only_the_latest_changes_of_state_are_stored);
    tcase_add_test(tests, tamed_text_cannot_steer_a_terminal);
}

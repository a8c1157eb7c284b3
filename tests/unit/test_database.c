/* Readers of the job's database, which work on a copy. */
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/os/folder.h"
#include "common/util/xalloc.h"
#include "coord/database/database.h"
#include "tests/unit/suites.h"

/* Each version takes some 20 pages, so the log starts over after about 50. */
enum { POINTS = 2000 };

static char folder[] = "/tmp/paceline-database-XXXXXX";
static struct error error;

static struct path file(const char *ending)
{
    return path_format("%s/" DATABASE_FILE "%s", folder, ending);
}

static void remove_files(void)
{
    unlink(file("").text);
    unlink(file("-wal").text);
    unlink(file("-shm").text);
}

/* One transaction gives every point of a time series the same value. */
static bool write_version(struct database *writer, uint64_t version)
{
    static struct point points[POINTS];
    for (uint64_t i = 0; i < POINTS; i++)
        points[i] = (struct point){i, (double)version + 0.5, 1};
    struct message message = {
        MSG_TIME_SERIES, .time_series = {.name = "a", .points = points, .points_count = POINTS}};
    return database_write(writer, &message, &error);
}

static uint64_t read_version(struct database *reader)
{
    struct arena *arena = or_abort(arena_new());
    struct history history;
    ck_assert_msg(database_read_history(reader, ONLY_SERIES, &history, arena, &error), "%s",
                  error.text);
    ck_assert_uint_eq(history.series_list_count, 1);
    ck_assert_uint_eq(history.series_list->points_count, POINTS);
    double value = history.series_list->points->value;
    unsigned others = 0;
    EACH (point, history.series_list, points)
        others += point->value != value;
    ck_assert_uint_eq(others, 0);
    arena_free(arena);
    return (uint64_t)value;
}

/* In a process of its own. Unless it `closes`, it leaves its log behind. */
static pid_t start_writer(uint64_t first, uint64_t last, bool closes)
{
    pid_t pid = fork();
    if (pid != 0)
        return pid;
    struct database *writer = NULL;
    for (uint64_t version = first; version <= last; version++) {
        if ((writer == NULL && (writer = database_open(folder, true, &error)) == NULL) ||
            !write_version(writer, version))
            _exit(1);
        if (closes && (version % 170 == 0 || version == last)) {
            database_close(writer);
            writer = NULL;
        }
    }
    _exit(0);
}

static void write_versions(uint64_t first, uint64_t last, bool closes)
{
    int status;
    ck_assert_int_gt(waitpid(start_writer(first, last, closes), &status, 0), 0);
    ck_assert_int_eq(status, 0);
}

static struct database *open_reader(void)
{
    struct database *reader = database_open(folder, false, &error);
    ck_assert_msg(reader != NULL, "%s", error.text);
    return reader;
}

static uint64_t read_anew(void)
{
    struct database *reader = open_reader();
    uint64_t version = read_version(reader);
    database_close(reader);
    return version;
}

START_TEST(readers_see_whole_commits_in_order_while_logs_and_writers_come_and_go)
{
    or_abort(mkdtemp(folder));
    write_versions(0, 0, true);
    struct database *follower = open_reader();
    pid_t writer = start_writer(1, 500, true);
    int status;
    uint64_t seen = 0;
    for (unsigned turn = 0; waitpid(writer, &status, WNOHANG) == 0; turn++) {
        uint64_t version = turn % 2 == 0 ? read_version(follower) : read_anew();
        ck_assert_uint_ge(version, seen);
        seen = version;
    }
    ck_assert_int_eq(status, 0);
    ck_assert_uint_eq(read_version(follower), 500);
    database_close(follower);
    remove_files();
    rmdir(folder);
}
END_TEST

START_TEST(a_log_that_is_cut_or_damaged_reads_as_sqlite_recovers_it)
{
    struct chance chance = {(uint64_t)_i + 1};
    struct stat status;
    or_abort(mkdtemp(folder));
    write_versions(0, 0, true);
    write_versions(1, 10, false);
    struct database *follower = open_reader();
    ck_assert_uint_eq(read_version(follower), 10);
    int log = open(file("-wal").text, O_RDWR | O_CLOEXEC);
    ck_assert_int_eq(fstat(log, &status), 0);
    off_t at = (off_t)chance_in(&chance, 0, _i < 4 ? 31 : (uint64_t)status.st_size - 8);
    ck_assert(_i % 2 == 0 ? ftruncate(log, at) == 0 : pwrite(log, "damaged", 7, at) == 7);
    close(log);
    uint64_t copied = read_anew();
    ck_assert_uint_lt(copied, 10);

    struct database *recovered = or_abort(database_open(folder, true, &error));
    ck_assert_uint_eq(read_version(recovered), copied);
    /* What the follower has applied is now overwritten. */
    for (uint64_t version = 11; version <= 22; version++)
        ck_assert(write_version(recovered, version));
    ck_assert_uint_eq(read_version(follower), 22);
    database_close(recovered);
    database_close(follower);
    remove_files();
    rmdir(folder);
}
END_TEST

START_TEST(a_reader_stays_with_a_database_that_has_been_replaced)
{
    or_abort(mkdtemp(folder));
    write_versions(1, 2, false);
    struct database *reader = open_reader();
    ck_assert(!database_has_moved(reader));
    remove_files();
    write_versions(7, 7, false);
    ck_assert(database_has_moved(reader));
    ck_assert_uint_eq(read_version(reader), 2);
    ck_assert_uint_eq(read_anew(), 7);
    database_close(reader);
    remove_files();
    rmdir(folder);
}
END_TEST

void add_database_tests(TCase *tests)
{
    tcase_add_test(tests, readers_see_whole_commits_in_order_while_logs_and_writers_come_and_go);
    tcase_add_loop_test(tests, a_log_that_is_cut_or_damaged_reads_as_sqlite_recovers_it, 0, 16);
    tcase_add_test(tests, a_reader_stays_with_a_database_that_has_been_replaced);
}

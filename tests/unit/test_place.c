/* Compare-and-swap on the record in a folder. The cluster tests have it for a bucket. */
#include <ftw.h>
#include <pthread.h>
#include <stdio.h>

#include "common/place/place.h"
#include "tests/unit/suites.h"

enum { RACERS = 8, RACES = 20 };

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

struct writer {
    struct place *place;
    struct place_record held;
    struct term term;
    enum write_verdict verdict;
};

static struct writer stand(const char *folder, uint32_t id)
{
    struct error error;
    struct writer writer = {place_open(folder, NULL)};
    ck_assert_msg(place_read_record(writer.place, &writer.held, &error), "%s", error.text);
    json_decref(writer.held.json);
    writer.term.id = (term_number(writer.held.term.id) + 1) << TERM_RANDOM_BITS | id;
    return writer;
}

static void *write_next(void *argument)
{
    struct writer *writer = argument;
    struct error error;
    json_t *json = json_object();
    writer->term.writes++;
    writer->verdict = place_write_record(writer->place, &writer->held, &writer->term, json, &error);
    json_decref(json);
    return NULL;
}

START_TEST(each_race_has_one_winner)
{
    char folder[] = "/tmp/paceline-test-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    for (int race = 0; race < RACES; race++) {
        struct writer writers[RACERS];
        pthread_t threads[RACERS];
        int winners = 0;
        for (uint32_t i = 0; i < RACERS; i++)
            writers[i] = stand(folder, i);
        for (int i = 0; i < RACERS; i++)
            ck_assert_int_eq(pthread_create(&threads[i], NULL, write_next, &writers[i]), 0);
        for (int i = 0; i < RACERS; i++) {
            pthread_join(threads[i], NULL);
            ck_assert_int_ne(writers[i].verdict, WRITE_AGAIN);
            winners += writers[i].verdict == WRITE_DONE;
            place_close(writers[i].place);
        }
        ck_assert_int_eq(winners, 1);
    }
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}
END_TEST

/* After enough writes, the file that it would make has been removed again. */
START_TEST(a_deposed_writer_loses_however_far_behind)
{
    char folder[] = "/tmp/paceline-test-XXXXXX";
    ck_assert_ptr_nonnull(mkdtemp(folder));
    struct writer old = stand(folder, 1);
    write_next(&old);
    struct writer new = stand(folder, 2);
    for (int i = 0; i <= _i; i++)
        write_next(&new);
    write_next(&old);
    ck_assert_int_eq(old.verdict, WRITE_LOST);
    write_next(&new);
    ck_assert_int_eq(new.verdict, WRITE_DONE);
    place_close(old.place);
    place_close(new.place);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}
END_TEST

void add_place_tests(TCase *tests)
{
    tcase_add_test(tests, each_race_has_one_winner);
    tcase_add_loop_test(tests, a_deposed_writer_loses_however_far_behind, 0, 10);
}

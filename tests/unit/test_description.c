/* Which command lines are the same job. */
#include "coord/job/differences.h"
#include "tests/unit/suites.h"
#include "worker/io/arguments.h"

static const struct pair {
    const char *was, *now; /* Words are separated by spaces. */
    uint64_t steps_now;    /* It had 20 steps, in epochs of 10. */
    const char *listed;
} pairs[] = {
    {"python train.py --a 1 --b", "/venv/bin/python3.12 -u -X dev ../x/train.py --b --a=1", 20, ""},
    {"python -um pkg.run a/t.py", "python -m pkg.run b/t.py", 20, ""},
    {"python a.py", "python b.py", 20, "the script is b.py, but its is a.py"},
    {"./t --HF_TOKEN=hf_0123456789abcdefghij", "./t", 20,
     "--HF_TOKEN is not given, but its is (secret)"},
    {"./t --db-password a", "./t --db-password b", 20, ""},
    {"./t --pad-token a", "./t --pad-token b", 20, "--pad-token is b, but its is a"},
    {"./t s3://me:p@ss@h/a?sig=1", "./t s3://h/b", 20,
     "argument 1 is s3://h/b, but its is s3://h/a"},
    {"./t s3://b/??.tar,lr=1", "./t s3://b/??.tar,lr=2", 20,
     "argument 1 is s3://b/??.tar,lr=2, but its is s3://b/??.tar,lr=1"},
    {"./t --layers 1 2", "./t --layers 1 3", 20, "--layers (2) is 3, but its is 2"},
    {"./t --shift -1", "./t --shift -2", 20, "--shift is -2, but its is -1"},
    {"./t a/data", "./t b/data", 20, "argument 1 is b/data, but its is a/data"},
    {"./t --epochs 2", "./t --epochs 4", 20, "--epochs is 4, but its is 2"},
    {"./t --epochs 2", "./t --epochs 4", 40, ""},
    {"./t 2", "./t 4", 40, ""},
    {"./t", "./t -n 40", 40, ""},
    {"./t --steps 20", "./t", 40, ""},
    {"./t lr=1 run.max_epochs=2", "./t run.max_epochs=4 lr=1", 40, ""},
    {"./t --tokens 1e6", "./t --tokens 2e6", 40, ""},
    {"./t --epochs 2", "./t --epochs 4 --lr 0.5", 40, "--lr is 0.5, but its is not given"},
    {"./t --lr 0.25", "./t --lr 0.5", 40, "--lr is 0.5, but its is 0.25"},
    {"./t --epochs 2 --depth 2", "./t --epochs 4 --depth 4", 40, "--depth is 4, but its is 2"},
    {"./t --epochs 2 --log-steps 2", "./t --epochs 4 --log-steps 5", 40,
     "--log-steps is 5, but its is 2"},
};

static struct description describe(const char *words, struct arena *arena)
{
    struct description description = {0};
    struct error error;
    size_t size = strlen(words) + 1;
    char *line = arena_text(arena, words, size - 1);
    for (size_t i = 0; i < size; i++)
        line[i] = (char)(line[i] == ' ' ? '\0' : line[i]);
    ck_assert(arguments_describe(line, size, &description, arena));
    if (description.settings_count > 0)
        qsort(description.settings, description.settings_count, sizeof *description.settings,
              settings_compare);
    ck_assert_msg(description_check(&description, &error), "%s", error.text);
    return description;
}

static struct report compare(struct pair pair)
{
    struct arena *arena = arena_new();
    struct description was = describe(pair.was, arena);
    struct description now = describe(pair.now, arena);
    struct spec spec = {.samples = 80, .total_steps = 20, .batch_size = 8, .micro_batch = 1};
    struct spec longer = spec;
    struct report report = {""};
    longer.total_steps = pair.steps_now;
    struct differences differences = differences_find(&was, &now);
    differences_drop_allowed(&differences, &spec, &longer);
    differences_list(&differences, "its", 400, &report);
    free(differences.items);
    free(was.settings);
    free(now.settings);
    arena_free(arena);
    return report;
}

START_TEST(only_what_may_change_the_result_is_a_difference)
{
    struct report report = compare(pairs[_i]);
    ck_assert_str_eq(report.text, pairs[_i].listed);
}
END_TEST

START_TEST(long_command_lines_are_compared_whole_and_listed_in_part)
{
    enum { WORDS = 3 * MAX_ARGUMENTS };
    static char was[2 * WORDS], now[2 * WORDS];
    for (size_t i = 0; i + 1 < sizeof was; i++)
        was[i] = now[i] = i % 2 == 0 ? 'a' : ' ';
    now[sizeof now - 2] = 'b';
    struct report report = compare((struct pair){was, now, 20});
    assert_contains(report.text, "the hash of the last arguments is");
    report = compare((struct pair){was, "./t", 20});
    assert_contains(report.text, " more");
    ck_assert_uint_lt(strlen(report.text), 600);
}
END_TEST

void add_description_tests(TCase *tests)
{
    tcase_add_loop_test(tests, only_what_may_change_the_result_is_a_difference, 0, COUNT_OF(pairs));
    tcase_add_test(tests, long_command_lines_are_compared_whole_and_listed_in_part);
}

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
    {"./t --pw a --db host=h;password=a", "./t --pw b --db host=h;password=b", 20, ""},
    {"./t {\"api_key\":\"aaaaaaaaaaaaaaaaaaaaaaaa\",\"key\":1}", "./t", 20,
     "argument 1 is not given, but its is {\"api_key\":\"\",\"key\":1}"},
    {"./t --net EfficientNetV2Small", "./t", 20,
     "--net is not given, but its is EfficientNetV2Small"},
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

START_TEST(a_generated_key_under_any_name_is_compared_and_not_kept)
{
    struct report report = compare((struct pair){"./t --hook https://h/T1/x9Kq2LmZ7rTb4WcY8",
                                                 "./t --hook https://h/T1/x9Kq2LmZ7rTb4WcY9", 20});
    assert_contains(report.text, "--hook is https://h/T1/(hash ");
    ck_assert_ptr_null(strstr(report.text, "x9Kq"));
}
END_TEST

static const struct {
    const char *one, *other;
    bool is_local;
} nodes[] = {
    {"./t --data /mnt/a", "./t --data /scratch/b", true},
    {"./t --node_rank 0 --num-workers 2", "./t --node_rank 1 --num-workers 8", true},
    {"./t --config /a/run.yaml", "./t --config /b/run.yaml", true},
    {"./t /a/0.tar", "./t /a/1.tar --verbose", true},
    {"./t --config /a/small.yaml", "./t --config /a/large.yaml", false},
    {"./t --model /m/gpt2/", "./t --model /m/llama/", false},
    {"./t --smoothing 0.1", "./t --smoothing 0.2", false},
    {"./t --dropout 0.1", "./t", false},
    {"./t --lora-rank 4", "./t --lora-rank 8", false},
    {"python a.py", "python b.py", false},
};

START_TEST(nodes_may_differ_only_in_what_is_about_the_node)
{
    struct arena *arena = arena_new();
    struct description one = describe(nodes[_i].one, arena);
    struct description other = describe(nodes[_i].other, arena);
    struct differences differences = differences_find(&one, &other);
    struct differences local = {0};
    differences_split_local(&differences, false, &local);
    ck_assert_int_eq(differences.items_count == 0, nodes[_i].is_local);
    ck_assert_int_eq(local.items_count > 0, nodes[_i].is_local);
    free(local.items);
    free(differences.items);
    free(one.settings);
    free(other.settings);
    arena_free(arena);
}
END_TEST

void add_description_tests(TCase *tests)
{
    tcase_add_loop_test(tests, only_what_may_change_the_result_is_a_difference, 0, COUNT_OF(pairs));
    tcase_add_loop_test(tests, nodes_may_differ_only_in_what_is_about_the_node, 0, COUNT_OF(nodes));
    tcase_add_test(tests, a_generated_key_under_any_name_is_compared_and_not_kept);
    tcase_add_test(tests, long_command_lines_are_compared_whole_and_listed_in_part);
}

#include "broker/io/reduce_pool.h"
#include "common/tensor/sparse_rows.h"
#include "common/util/xalloc.h"
#include "tests/unit/suites.h"

enum { MOST_SLOTS = 40, VALUES = 3000 };

static float leaves[MOST_SLOTS][VALUES];

static float tree_sum(uint32_t first, uint32_t size, uint32_t slots, size_t index)
{
    if (size == 1)
        return leaves[first][index];
    float left = tree_sum(first, size / 2, slots, index);
    return first + size / 2 < slots ? left + tree_sum(first + size / 2, size / 2, slots, index)
                                    : left;
}

static struct span new_span(size_t size)
{
    return (struct span){or_abort(buffer_new_private(size)), 0, size};
}

static struct span subtree_sum(struct range range, uint32_t slots)
{
    struct span sum = new_span(sizeof leaves[0]);
    uint32_t size = 1;
    while (size < range_length(range))
        size *= 2;
    for (size_t i = 0; i < VALUES; i++)
        ((float *)(void *)span_bytes(sum))[i] = tree_sum(range.begin, size, slots, i);
    return sum;
}

START_TEST(any_division_of_the_slots_gives_the_trees_bits)
{
    struct chance chance = {(uint64_t)_i};
    uint32_t slots = chance_in(&chance, 1, MOST_SLOTS);
    struct reduce_input inputs[MOST_SLOTS];
    size_t count = 0;
    for (size_t i = 0; i < (size_t)MOST_SLOTS * VALUES; i++)
        leaves[i / VALUES][i % VALUES] = (float)chance_in(&chance, 0, 1000000) / 777 - 600;
    for (uint32_t next = 0; next < slots; count++) {
        struct range range =
            range_first_subtree((struct range){next, chance_in(&chance, next + 1, slots)}, slots);
        ck_assert(range_is_subtree(range, slots));
        size_t place = chance_in(&chance, 0, (uint32_t)count);
        memmove(&inputs[count], &inputs[place], sizeof inputs[0]);
        inputs[place] = (struct reduce_input){.range = range, .span = subtree_sum(range, slots)};
        next = range.end;
    }
    reduce_arrange(inputs, count, slots, true);
    struct table table = {&(struct region){sizeof leaves[0], DTYPE_F32, REDUCE_SUM}, 1};
    struct reduce_task reduce_task = {&table, 0,     new_span(sizeof leaves[0]),
                                      inputs, count, .stream = _i % 2 == 0};
    reduce_bytes(&reduce_task, 0, reduce_task.out.size);
    struct span expected = subtree_sum((struct range){0, slots}, slots);
    ck_assert_mem_eq(span_bytes(reduce_task.out), span_bytes(expected), expected.size);
    span_drop(&expected);
    span_drop(&reduce_task.out);
    while (count > 0)
        span_drop(&inputs[--count].span);
}
END_TEST

/* The reduction starts inside the first region, and is large enough for every thread to take
 * part. */
START_TEST(threads_combine_each_region_in_its_own_way)
{
    enum { SKIPPED = 128, DOUBLES = 400000, INTEGERS = 100001, TOTAL = DOUBLES + INTEGERS };
    struct region regions[] = {{SKIPPED + 8 * DOUBLES, DTYPE_F64, REDUCE_SUM},
                               {8 * INTEGERS, DTYPE_I64, REDUCE_MAX}};
    struct reduce_input inputs[3];
    union number {
        double real;
        int64_t integer;
    } * numbers;
    for (uint32_t k = 0; k < 3; k++) {
        inputs[k] = (struct reduce_input){{k, k + 1}, new_span(8 * TOTAL)};
        numbers = (void *)span_bytes(inputs[k].span);
        for (int64_t i = 0; i < TOTAL; i++)
            numbers[i] = i < DOUBLES ? (union number){.real = (double)i + k}
                                     : (union number){.integer = (i + k) % 3 - i};
    }
    reduce_arrange(inputs, 3, 3, false);
    struct reduce_task reduce_task = {&(struct table){regions, 2}, SKIPPED, new_span(8 * TOTAL),
                                      inputs, 3};
    struct reducer *reducer = reduce_pool_new(4);
    numbers = (void *)span_bytes(reduce_task.out);
    for (int round = 0; round < 20; round++) {
        memset(numbers, 0xff, reduce_task.out.size);
        reducer->run(reducer, &reduce_task);
        for (int64_t i = 0; i < TOTAL; i++)
            if (i < DOUBLES ? numbers[i].real != 3.0 * (double)i + 3 : numbers[i].integer != 2 - i)
                ck_abort_msg("element %" PRId64 " is wrong", i);
    }
    reduce_pool_free(reducer);
    span_drop(&reduce_task.out);
    for (size_t k = 0; k < 3; k++)
        span_drop(&inputs[k].span);
}
END_TEST

START_TEST(rows_from_a_peer_are_checked)
{
    struct record {
        struct row row;
        double value;
    };
    static const struct {
        struct row second;
        size_t cut;
        bool valid;
    } cases[] = {
        {{6, 0, DTYPE_F64, 8}, 0, true},      {{0, 1, DTYPE_F32, 8}, 0, true},
        {{5, 0, DTYPE_F64, 8}, 0, false},     {{4, 0, DTYPE_F64, 8}, 0, false},
        {{6, 0, DTYPE_F64, 8}, 1, false},     {{6, 0, DTYPE_I64, 8}, 0, false},
        {{6, 0, DTYPE_F64, NEVER}, 0, false}, {{6, 0, DTYPE_F64, 7}, 1, false},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct record records[] = {{{5, 0, DTYPE_F64, 8}, 1}, {cases[i].second, 2}};
        struct buffer buffer = {.bytes = (uint8_t *)records};
        ck_assert_msg(rows_are_valid((struct span){&buffer, 0, sizeof records - cases[i].cut}) ==
                          cases[i].valid,
                      "case %zu", i);
    }
}
END_TEST

void add_reduce_tests(TCase *tests)
{
    tcase_add_loop_test(tests, any_division_of_the_slots_gives_the_trees_bits, 0, 60);
    tcase_add_test(tests, threads_combine_each_region_in_its_own_way);
    tcase_add_test(tests, rows_from_a_peer_are_checked);
}

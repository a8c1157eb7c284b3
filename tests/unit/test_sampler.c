#include "common/tensor/sampler.h"
#include "tests/unit/suites.h"

enum { MOST_SAMPLES = 700 };

static void fill_slot(const struct spec *spec, uint64_t step, uint32_t slot, uint64_t *indices)
{
    sampler_fill(spec, (struct passes){0}, step, (struct range){slot, slot + 1}, indices);
}

/* Returns how many samples have been seen by the end of the run. */
static uint64_t check_run(const struct spec *spec, struct passes passes, uint64_t step,
                          struct range run, uint64_t seen)
{
    uint64_t indices[MOST_SAMPLES];
    uint64_t fewest = divide_up(range_length(run), passes.largest);
    bool may_be_single =
        passes.largest < 6 || range_length(run) < 3 || spec->samples - step * spec->batch_size == 1;
    for (struct range pass; range_length(run) > 0; run.begin = pass.end, fewest--) {
        pass = passes_first(passes, run);
        uint32_t count = sampler_pass_count(spec, passes, step, pass);
        ck_assert(count <= passes.largest && (count != 1 || may_be_single));
        sampler_fill(spec, passes, step, pass, indices);
        for (uint32_t i = 0; i < count; i++)
            ck_assert_uint_eq(indices[i], seen++);
    }
    ck_assert_uint_eq(fewest, 0);
    return seen;
}

START_TEST(any_workers_passes_hold_each_sample_once_within_the_cap)
{
    struct chance chance = {(uint64_t)_i};
    struct spec spec = {.batch_size = chance_in(&chance, 1, 40), .micro_batch = 1, .merges = true};
    spec.samples = chance_in(&chance, 1, 100);
    struct passes passes = {chance_in(&chance, 1, spec.batch_size)};
    uint64_t seen = 0;
    for (uint64_t step = 0; step < spec_steps_per_epoch(&spec); step++)
        for (struct range run = {0}; run.end < spec.batch_size;) {
            run = (struct range){run.end, chance_in(&chance, run.end + 1, spec.batch_size)};
            seen = check_run(&spec, passes, step, run, seen);
        }
    ck_assert_uint_eq(seen, spec.samples);
}
END_TEST

START_TEST(an_epoch_holds_each_sample_once)
{
    struct chance chance = {(uint64_t)_i};
    struct spec spec = {.seed = (uint64_t)_i, .shuffle = _i % 5 != 0, .drop_last = _i % 3 == 0};
    spec.samples = chance_in(&chance, 1, MOST_SAMPLES);
    spec.batch_size = chance_in(&chance, 1, spec.drop_last ? (uint32_t)spec.samples : MOST_SAMPLES);
    spec.micro_batch = chance_in(&chance, 1, spec.batch_size);
    uint64_t steps = spec_steps_per_epoch(&spec);
    uint64_t indices[MOST_SAMPLES];
    bool seen[MOST_SAMPLES] = {false};
    uint64_t total = 0;
    for (uint64_t step = 2 * steps; step < 3 * steps; step++) {
        for (uint32_t slot = 0; slot < spec_slots(&spec); slot++) {
            fill_slot(&spec, step, slot, indices);
            for (uint32_t i = 0; i < sampler_count(&spec, step, slot); i++, total++) {
                ck_assert(indices[i] < spec.samples && !seen[indices[i]]);
                ck_assert(spec.shuffle || indices[i] == total);
                seen[indices[i]] = true;
            }
        }
    }
    ck_assert_uint_eq(total, spec.samples - (spec.drop_last ? spec.samples % spec.batch_size : 0));
    ck_assert_uint_eq(spec_samples_before(&spec, 3 * steps), 3 * total);
}
END_TEST

START_TEST(each_sample_is_as_likely_in_each_place)
{
    enum { SAMPLES = 10, EPOCHS = 10000 };
    struct spec spec = {
        .samples = SAMPLES, .batch_size = SAMPLES, .micro_batch = SAMPLES, .shuffle = true};
    unsigned counts[SAMPLES][SAMPLES] = {{0}};
    uint64_t indices[SAMPLES];
    for (uint64_t epoch = 0; epoch < EPOCHS; epoch++) {
        fill_slot(&spec, epoch, 0, indices);
        for (size_t place = 0; place < SAMPLES; place++)
            counts[place][indices[place]]++;
    }
    /* Five standard deviations. */
    for (size_t i = 0; i < (size_t)SAMPLES * SAMPLES; i++)
        ck_assert_int_le(abs((int)counts[i / SAMPLES][i % SAMPLES] - EPOCHS / SAMPLES), 150);
}
END_TEST

/* A checkpoint resumes rightly only if these never change. */
START_TEST(the_order_and_the_seeds_are_fixed)
{
    struct spec spec = {
        .seed = 42, .samples = 60000, .batch_size = 256, .micro_batch = 4, .shuffle = true};
    uint64_t indices[4];
    fill_slot(&spec, 1000, 3, indices);
    ck_assert_mem_eq(indices, ((uint64_t[]){12219, 6400, 6045, 31089}), sizeof indices);
    ck_assert_uint_eq(sampler_slot_seed(&spec, 1000, 3), 0xc002e1a7f861ff57U);
    ck_assert_uint_eq(sampler_step_seed(&spec, 1000), 0x5c8d3980a70ce134U);
}
END_TEST

void add_sampler_tests(TCase *tests)
{
    tcase_add_loop_test(tests, an_epoch_holds_each_sample_once, 0, 60);
    tcase_add_loop_test(tests, any_workers_passes_hold_each_sample_once_within_the_cap, 0, 300);
    tcase_add_test(tests, each_sample_is_as_likely_in_each_place);
    tcase_add_test(tests, the_order_and_the_seeds_are_fixed);
}

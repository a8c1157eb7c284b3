#include "common/tensor/sampler.h"
#include "tests/unit/suites.h"

enum { MOST_SAMPLES = 700 };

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
            sampler_fill(&spec, step, slot, indices);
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
        sampler_fill(&spec, epoch, 0, indices);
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
    sampler_fill(&spec, 1000, 3, indices);
    ck_assert_mem_eq(indices, ((uint64_t[]){12219, 6400, 6045, 31089}), sizeof indices);
    ck_assert_uint_eq(sampler_slot_seed(&spec, 1000, 3), 0xc002e1a7f861ff57U);
    ck_assert_uint_eq(sampler_step_seed(&spec, 1000), 0x5c8d3980a70ce134U);
}
END_TEST

void add_sampler_tests(TCase *tests)
{
    tcase_add_loop_test(tests, an_epoch_holds_each_sample_once, 0, 60);
    tcase_add_test(tests, each_sample_is_as_likely_in_each_place);
    tcase_add_test(tests, the_order_and_the_seeds_are_fixed);
}

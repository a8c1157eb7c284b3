/* The library's own updates: their kernels, how they are spread over stripes, and their calls. */
#include <math.h>
#include <paceline.h>

#include "common/tensor/stripes.h"
#include "tests/unit/suites.h"

enum { MOST = 300, ARRAYS = 4 };

union numbers {
    float f32[2 * MOST];
    double f64[MOST];
};

START_TEST(every_set_updates_to_the_portable_bits)
{
    struct chance chance = {(uint64_t)_i};
    const struct kernels *sets[KERNEL_SETS_MAX];
    size_t sets_count = kernels_supported(sets);
    size_t count = chance_in(&chance, 1, MOST - 1);
    enum dtype dtype = _i / UPDATE_KERNELS % 2 == 0 ? DTYPE_F32 : DTYPE_F64;
    struct update_factors factors = {-1, 0.01, 0.3, 0.9, 0.1, 0.2, 1.7, 0.99, 1e-8};
    union numbers start[ARRAYS] = {0};
    union numbers ends[KERNEL_SETS_MAX][ARRAYS];
    for (size_t i = 0; i < (size_t)ARRAYS * MOST; i++) {
        double value = (double)chance_in(&chance, 1, 1000000) / 7919;
        if (dtype == DTYPE_F32)
            start[i / MOST].f32[i % MOST] = (float)value;
        else
            start[i / MOST].f64[i % MOST] = value;
    }
    for (size_t i = 0; i < sets_count; i++) {
        union numbers *end = memcpy(ends[i], start, sizeof start);
        size_t used = count * dtype_size(dtype);
        sets[i]->update[_i % UPDATE_KERNELS][dtype](
            (struct update_arrays){end, {end + 1, end + 2}, end + 3}, &factors, count);
        ck_assert_mem_eq(end, ends[0], sizeof start);
        ck_assert_mem_ne(end, start, used);
        ck_assert_mem_eq((uint8_t *)end + used, (uint8_t *)start + used, sizeof *end - used);
    }
}
END_TEST

static void claim(uint8_t *stripe, uint64_t offset, uint64_t size, uint64_t begin, uint64_t end)
{
    ck_assert(size == 0 || (offset >= begin && offset + size <= end));
    ck_assert(memchr(stripe + offset, 1, size) == NULL);
    memset(stripe + offset, 1, size);
}

START_TEST(each_element_has_one_place_in_the_stripes)
{
    struct chance chance = {(uint64_t)_i};
    uint64_t shapes[6][2];
    struct segment segments[COUNT_OF(shapes)];
    struct spec spec = {.segments = segments, .segments_count = chance_in(&chance, 1, 6)};
    for (uint32_t i = 0; i < spec.segments_count; i++) {
        enum segment_role role = chance_in(&chance, 0, ROLE_CONSTANT);
        shapes[i][0] = chance_in(&chance, 1, 200);
        shapes[i][1] = chance_in(&chance, 1, 40);
        segments[i] = (struct segment){
            "", role, role == ROLE_MAXIMUM ? DTYPE_I64 : chance_in(&chance, 0, DTYPE_BF16),
            shapes[i], 2};
        segments[i].moments = segment_is_gradient(&segments[i]) ? chance_in(&chance, 0, 2) : 0;
    }
    struct striping striping;
    ck_assert(striping_init(&striping, &spec));
    uint8_t *taken = calloc(STRIPES, striping.size);
    for (uint32_t i = 0; i < spec.segments_count; i++) {
        bool constant = segments[i].role == ROLE_CONSTANT;
        uint64_t width = constant ? 1 : dtype_size(dtype_wide(segments[i].dtype));
        uint64_t next = 0;
        for (uint64_t number = 0; number < striping_runs(&striping, i); number++) {
            struct stripe_run run = striping_run(&striping, i, number);
            uint8_t *stripe = taken + run.stripe * striping.size;
            ck_assert(run.count == 0 || run.first == next);
            next += run.count;
            claim(stripe, run.values, run.count * width, 0, striping.counts);
            for (uint32_t moment = 0; moment < segments[i].moments; moment++)
                claim(stripe, run.moments[moment], run.count * width, striping.dense_moments,
                      striping.row_versions);
        }
        ck_assert_uint_eq(next, segment_elements(&segments[i]) *
                                    (constant ? dtype_size(segments[i].dtype) : 1));
    }
    free(taken);
    striping_clear(&striping);
}
END_TEST

/* PyTorch's PolynomialLR, CosineAnnealingLR, MultiStepLR and LinearLR give these. */
START_TEST(schedules_have_their_known_values)
{
    const uint64_t boundaries[] = {3, 7};
    const double rates[] = {1, 0.1, 0.01};
    const double piecewise[] = {1, 1, 1, 0.1, 0.1, 0.1, 0.1, 0.01, 0.01};
    ck_assert_double_eq_tol(pace_lr_polynomial(5, 20, 0.1, 0, 2), 0.05625, 1e-15);
    ck_assert_double_eq(pace_lr_polynomial(21, 20, 0.1, 0.01, 0.5), 0.01);
    ck_assert_double_eq(pace_lr_polynomial(0, 0, 0.1, 0.01, 1), 0.01);
    ck_assert_double_eq_tol(pace_lr_cosine(10, 30, 0.5, 0.1), 0.4, 1e-15);
    ck_assert_double_eq(pace_lr_cosine(45, 30, 0.5, 0.1), 0.1);
    ck_assert_double_eq_tol(pace_lr_warmup(2, 5, 0.1), 0.46, 1e-15);
    ck_assert_double_eq(pace_lr_warmup(9, 5, 0.1), 1);
    for (uint64_t step = 0; step < COUNT_OF(piecewise); step++)
        ck_assert_double_eq(pace_lr_piecewise(step, 2, boundaries, rates), piecewise[step]);
    ck_assert_double_nan(pace_lr_piecewise(0, 2, NULL, rates));
}
END_TEST

static float weights[2] = {1, 1};
static float velocity[2];

/* Returns after the first inner loop, whose gradient is {2, 4}. */
static pace_job *compute_one_step(const pace_parameter *parameter)
{
    pace_options options = {sizeof options, .samples = 1, .batch_size = 1, .epochs = 1};
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    pace_job *job;
    unsetenv("PACELINE_BROKER");
    pace_job_new(&options, &job);
    pace_segment_add(job, "weights", PACE_GRADIENT, PACE_F32, 1, (uint64_t[]){2}, NULL);
    pace_state_add_tensor(job, "weights", PACE_F32, 1, (uint64_t[]){2}, weights);
    if (parameter != NULL)
        pace_parameter_set(job, 0, parameter);
    ck_assert_int_eq(pace_next_step(job, &step), PACE_OK);
    while (pace_next_batch(job, &batch) == PACE_OK) {
        pace_backward(job, 1, 1);
        pace_add(job, 0, (float[]){2, 4});
    }
    return job;
}

START_TEST(a_written_gradient_takes_the_place_of_the_steps)
{
    static const float expected[][2] = {{0, -1}, {0.5F, 0.5F}, {1, 1}};
    pace_job *job = compute_one_step(&(pace_parameter){sizeof(pace_parameter), weights});
    pace_optimizer_set(job, 0, &(pace_optimizer){sizeof(pace_optimizer), .lr = 0.5});
    if (_i > 0)
        pace_write(job, 0, _i == 1 ? (float[]){1, 1} : NULL);
    ck_assert_int_eq(pace_update(job), PACE_OK);
    ck_assert_mem_eq(weights, expected[_i], sizeof weights);
    ck_assert_int_eq(pace_update(job), PACE_INVALID);
    assert_contains(pace_job_error(job), "this step has had its update");
    pace_job_free(job);
}
END_TEST

static const struct {
    uint32_t group;
    pace_optimizer optimizer;
    const char *message;
} misuses[] = {
    {0, {.lr = 1}, "the job has no parameters"},
    {1, {.lr = 1}, "group 1 follows no group"},
    {0, {.lr = NAN}, "the optimizer's lr is nan"},
    {0, {.method = PACE_ADAM, .beta2 = 1}, "beta2 is 1; it must be at least 0, and below 1"},
    {0, {.method = PACE_ADAM}, "needs 2 moments for weights, which has 1"},
    {0, {.method = PACE_SPARSE_ADAM + 1}, "the optimizer's method is unknown"},
};

START_TEST(a_wrong_update_is_named_and_changes_nothing)
{
    pace_parameter parameter = {sizeof parameter, weights, {velocity}};
    pace_optimizer optimizer = misuses[_i].optimizer;
    pace_job *job = compute_one_step(_i == 0 ? NULL : &parameter);
    optimizer.size = sizeof optimizer;
    pace_optimizer_set(job, misuses[_i].group, &optimizer);
    ck_assert_int_eq(pace_update(job), PACE_INVALID);
    assert_contains(pace_job_error(job), misuses[_i].message);
    ck_assert(weights[0] == 1 && weights[1] == 1);
    pace_job_free(job);
}
END_TEST

void add_optimizers_tests(TCase *tests)
{
    tcase_add_loop_test(tests, every_set_updates_to_the_portable_bits, 0, 6 * UPDATE_KERNELS);
    tcase_add_loop_test(tests, each_element_has_one_place_in_the_stripes, 0, 30);
    tcase_add_test(tests, schedules_have_their_known_values);
    tcase_add_loop_test(tests, a_written_gradient_takes_the_place_of_the_steps, 0, 3);
    tcase_add_loop_test(tests, a_wrong_update_is_named_and_changes_nothing, 0, COUNT_OF(misuses));
}

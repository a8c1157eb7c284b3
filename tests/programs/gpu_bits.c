/* Does the same steps in a job on the CPU and in one on GPU 0, and compares the bits that they
 * give: for each type and role, at sizes around the kernels' and the stages' edges, from either
 * memory. */
#include <paceline.h>
#include <stdio.h>
#include <string.h>

#include "mirror.h"
#include "tests/support/chance.h"

enum { SLOTS = 3, STEPS = 4, MOST = 1100003, ROW = 7 };

struct type {
    pace_dtype dtype;
    size_t size;
    uint64_t infinity; /* Its bits. 0 for an integer. */
};

static const struct type types[] = {
    {PACE_F32, 4, 0x7f800000},
    {PACE_F64, 8, 0x7ff0000000000000},
    {PACE_F16, 2, 0x7c00},
    {PACE_BF16, 2, 0x7f80},
    {PACE_I64, 8},
    {PACE_I32, 4},
    {PACE_I16, 2},
    {PACE_I8, 1},
    {PACE_U32, 4},
    {PACE_U16, 2},
    {PACE_U8, 1},
    {PACE_BOOL, 1},
};

struct segment {
    const struct type *type;
    pace_role role;
    uint64_t count;
};

static struct segment segments[128];
static uint32_t segments_count;
static uint8_t values[8 * MOST + 8], expected[8 * MOST];
static struct mirror twin;

static void list_segments(void)
{
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        const struct type *type = &types[i];
        pace_role role = type->infinity != 0 ? PACE_GRADIENT : PACE_MAXIMUM;
        const uint64_t counts[] = {0, 1, 257, type->infinity != 0 ? 65536 : 1000};
        for (size_t k = 0; k < COUNT_OF(counts); k++)
            segments[segments_count++] = (struct segment){type, role, counts[k]};
        if (type->infinity == 0)
            continue;
        segments[segments_count++] = (struct segment){type, PACE_AVERAGE, 1001};
        segments[segments_count++] = (struct segment){type, PACE_SPARSE_GRADIENT, 10 * ROW};
    }
    segments[segments_count++] = (struct segment){&types[0], PACE_GRADIENT, MOST};
}

static pace_job *make_job(void)
{
    pace_options options = PACE_OPTIONS_INIT;
    pace_job *job;
    options.samples = options.batch_size = SLOTS;
    options.steps = STEPS;
    options.micro_batch = 1;
    options.manual_state = true;
    pace_job_new(&options, &job);
    for (uint32_t i = 0; i < segments_count; i++) {
        char name[16];
        bool sparse = segments[i].role == PACE_SPARSE_GRADIENT;
        const uint64_t shape[] = {segments[i].count / (sparse ? ROW : 1), sparse ? ROW : 1};
        snprintf(name, sizeof name, "%u", i);
        pace_segment_add(job, name, segments[i].role, segments[i].type->dtype, 2, shape, NULL);
    }
    return job;
}

/* Any bits at first, which include subnormals, infinities and NaNs, and every 16-bit float. Later,
 * floats of like size, whose sums have to be rounded. */
static void draw(struct chance *chance, const struct segment *segment, uint64_t step)
{
    const struct type *type = segment->type;
    uint64_t lowest = type->infinity & -type->infinity;
    for (uint64_t i = 0; i < segment->count; i++) {
        uint64_t bits =
            step == 0 && segment->count == 65536 && type->size == 2 ? i : chance_next(chance);
        if (step >= 2 && type->infinity != 0)
            bits = (bits & ~type->infinity) | ((type->infinity / lowest / 2 - bits % 3) * lowest);
        memcpy(values + i * type->size, &(uint64_t){type->dtype == PACE_BOOL ? bits % 2 : bits},
               type->size);
    }
}

static bool is_nan(const struct type *type, const uint8_t *value)
{
    uint64_t bits = 0;
    memcpy(&bits, value, type->size);
    return type->infinity != 0 && (bits & ~((uint64_t)1 << (8 * type->size - 1))) > type->infinity;
}

static void add(pace_job *job, uint32_t index, const void *data)
{
    static const uint64_t rows[] = {9, 2, 9, 0};
    if (segments[index].role == PACE_SPARSE_GRADIENT)
        pace_add_rows(job, index, COUNT_OF(rows), rows, data);
    else
        pace_add(job, index, data);
}

static void compute(pace_job *cpu, pace_job *gpu, struct chance *chance, uint64_t step)
{
    double weight = chance_in(chance, 1, 1000) / 7.0;
    pace_backward(cpu, 1, weight);
    pace_backward(gpu, 1, weight);
    for (uint32_t i = 0; i < segments_count; i++) {
        /* In the last step, half of them stay untouched. */
        if (step + 1 == STEPS && i % 2 == 0)
            continue;
        draw(chance, &segments[i], step);
        add(cpu, i, values);
        size_t size = segments[i].count * segments[i].type->size;
        add(gpu, i, step % 2 == 0 ? mirror_put(twin, values, size) : values);
    }
}

/* One element in, so that the output is not aligned to more than its type. */
static bool compare(pace_job *cpu, pace_job *gpu, uint32_t index, bool from_gpu)
{
    const struct type *type = segments[index].type;
    size_t size = segments[index].count * type->size;
    memset(expected, 0x5a, size);
    memset(values, 0x5a, size + type->size);
    uint8_t *place = from_gpu ? mirror_put(twin, values, size + type->size) : values;
    pace_read(cpu, index, expected, NULL);
    pace_read(gpu, index, place + type->size, NULL);
    if (from_gpu)
        mirror_get(twin, values, size + type->size);
    for (size_t at = 0; at < size; at += type->size) {
        const uint8_t *got = values + type->size + at;
        if (memcmp(got, expected + at, type->size) == 0 ||
            (is_nan(type, got) && is_nan(type, expected + at)))
            continue;
        fprintf(stderr, "element %zu of segment %u, of type %d, differs\n", at / type->size, index,
                type->dtype);
        return false;
    }
    return true;
}

int main(void)
{
    struct chance chance = {1};
    pace_step step = PACE_STEP_INIT;
    pace_batch batch = PACE_BATCH_INIT;
    bool equal = true;
    uint64_t steps = 0;
    list_segments();
    pace_job *cpu = make_job();
    pace_job *gpu = make_job();
    pace_job_set_gpu(gpu, 0);
    mirror_open(gpu, 0);
    twin = mirror_new(values, sizeof values);
    for (; pace_next_step(cpu, &step) == PACE_OK && pace_next_step(gpu, &step) == PACE_OK;
         steps++) {
        while (pace_next_batch(cpu, &batch) + pace_next_batch(gpu, &batch) == 2 * PACE_OK)
            compute(cpu, gpu, &chance, step.number);
        for (uint32_t i = 0; i < segments_count; i++)
            equal &= compare(cpu, gpu, i, true) && compare(cpu, gpu, i, false);
    }
    equal &= steps == STEPS && pace_job_error(gpu)[0] == '\0';
    fprintf(stderr, "%s%s", pace_job_error(cpu), pace_job_error(gpu));
    pace_job_free(cpu);
    pace_job_free(gpu);
    puts(equal ? "all equal" : "not equal");
    return !equal;
}

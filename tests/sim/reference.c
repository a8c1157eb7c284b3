/* The toy model, and the sequential run that everything is checked against.
 *
 * Each gradient depends on the whole state and on its samples, so a slot that is lost, counted
 * twice or computed on another state changes the bits from then on. */
#include <string.h>

#include "common/tensor/sampler.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

/* Without --exact the values are whole numbers, which add up alike in any order. All
 * batches of streams give the same, since any number of them may be in a step. */
struct gradient reference_gradient(const struct sim *sim, const struct model *model, uint64_t step,
                                   uint32_t slot)
{
    uint64_t indices[SIM_MICRO_BATCH] = {0};
    bool stream = sim->spec.stream;
    uint32_t count = 0;
    if (sim->stream.is_used) {
        memcpy(indices, sim->stream.samples[step][slot], sizeof indices);
        while (count < SIM_MICRO_BATCH && indices[count] != 0)
            count++;
    } else {
        sampler_fill(&sim->spec, (struct passes){0}, step, (struct range){slot, slot + 1}, indices);
        count = sampler_count(&sim->spec, step, slot);
    }
    struct chance values = {
        XXH3_64bits_withSeed(indices, sizeof indices, XXH3_64bits(model, sizeof *model))};
    struct gradient gradient = {.weight = stream ? 1 : (float)count,
                                .row = chance_in(&values, 0, SIM_ROWS - 1)};
    float unit = sim->options.exact && !stream ? 0.001F : 1;
    for (size_t i = 0; i < COUNT_OF(model->dense); i++)
        gradient.sum.dense[i] = unit * (float)chance_in(&values, 1, 9999);
    gradient.sum.rows[gradient.row] = unit * (float)chance_in(&values, 1, 9999);
    return gradient;
}

void model_add(struct model *to, const struct model *from, float factor, float divisor)
{
    for (size_t i = 0; i < COUNT_OF(to->dense); i++)
        to->dense[i] += from->dense[i] * factor / divisor;
    for (size_t i = 0; i < SIM_ROWS; i++)
        to->rows[i] += from->rows[i] * factor / divisor;
}

/* The tree of exact mode, written out plainly. */
static struct gradient sum_of(const struct sim *sim, uint64_t step, uint32_t first, uint32_t size)
{
    struct gradient sum = {0};
    if (first >= spec_slots(&sim->spec))
        return sum;
    if (size == 1) {
        struct gradient leaf = reference_gradient(sim, &sim->reference[step], step, first);
        model_add(&sum.sum, &leaf.sum, leaf.weight, 1);
        sum.weight = leaf.weight;
        return sum;
    }
    sum = sum_of(sim, step, first, size / 2);
    struct gradient right = sum_of(sim, step, first + size / 2, size / 2);
    model_add(&sum.sum, &right.sum, 1, 1);
    sum.weight += right.weight;
    return sum;
}

void reference_prepare(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    sim->shapes[DENSE] = COUNT_OF(sim->reference[0].dense);
    sim->shapes[ROWS] = SIM_ROWS;
    /* Now and then, enough for several chunks and for several fragments of a transfer. */
    sim->shapes[BALLAST] = chance_percent(chance, 4) ? chance_in(chance, 20000, 150000) : 1;
    if (sim->largest_chunk != 0)
        sim->shapes[BALLAST] = chance_in(chance, 100, 600);
    if (sim->window != 0)
        sim->shapes[BALLAST] =
            chance_percent(chance, 50) ? 1 : chance_in(chance, 1, sim->window / 8);
    if (sim->ballast_size != 0)
        sim->shapes[BALLAST] = sim->ballast_size;
    sim->padding = xcalloc(sim->padding_size, 1);
    sim->segments[DENSE] =
        (struct segment){"dense", ROLE_GRADIENT, DTYPE_F32, &sim->shapes[DENSE], 1};
    sim->segments[ROWS] =
        (struct segment){"rows", ROLE_SPARSE_GRADIENT, DTYPE_F32, &sim->shapes[ROWS], 1};
    sim->ballast_gradient = xcalloc(sim->shapes[BALLAST], sizeof(float));
    for (uint64_t i = 0; i < sim->shapes[BALLAST]; i++)
        sim->ballast_gradient[i] = (float)(i % BALLAST_PERIOD);
    sim->segments[BALLAST] = (struct segment){
        "ballast", ROLE_GRADIENT, DTYPE_F32, &sim->shapes[BALLAST], 1, .frozen = sim->thaw_at != 0};
    sim->spec = (struct spec){.seed = sim->seed,
                              .samples = chance_in(chance, 30, 200),
                              .total_steps = SIM_STEPS,
                              .micro_batch = chance_in(chance, 1, SIM_MICRO_BATCH),
                              .shuffle = true,
                              .stream = sim->spec.stream,
                              .every_rank = sim->spec.every_rank,
                              .segments = sim->segments,
                              .segments_count = BALLAST + 1};
    sim->spec.batch_size =
        chance_in(chance, sim->spec.micro_batch, SIM_SLOTS * sim->spec.micro_batch);
    /* So that each of a scenario's workers has slots. */
    if (sim->scenario != NULL)
        sim->spec.batch_size = SIM_NODES * sim->spec.micro_batch;
    if (sim->spec.stream)
        sim->spec.samples = sim->spec.batch_size = sim->spec.micro_batch = 0;
    sim->spec.merges =
        sim->scenario == NULL && !sim->spec.stream && !sim->options.exact && sim->seed / 8 % 2 == 1;
    if (sharing_gathers(sim))
        sim->segments[sim->spec.segments_count++] =
            (struct segment){"bytes", ROLE_GATHERED, DTYPE_U8};
    sim->length = SIM_STEPS;
    if (sim->stream.is_used)
        stream_prepare(sim);
    for (uint64_t step = 0; step < sim->length; step++) {
        struct gradient sum = sum_of(sim, step, 0, sim->spec.stream ? 1 : 16);
        sim->reference[step + 1] = sim->reference[step];
        model_add(&sim->reference[step + 1], &sum.sum, 1, sum.weight);
    }
    if (sim->options.async)
        servers_prepare(sim);
    if (sim->options.local_steps > 0)
        rounds_prepare(sim);
    if (sim->stream.is_used)
        stream_add_segment(sim);
}

bool reference_is_trusted(const struct sim *sim, bool saved)
{
    return sim->options.local_steps == 0 &&
           (sim->damages == 0 || (saved && sim->damage == DAMAGE_ALONE));
}

float *ballast_new(const struct sim *sim)
{
    return xcalloc(sim->shapes[BALLAST] + 1 + SIM_RANKS + 1 + SIM_COUNTS, sizeof(float));
}

float *ballast_counts(const struct sim *sim, float *ballast)
{
    return ballast_frozen(sim, ballast) + 1;
}

float *ballast_frozen(const struct sim *sim, float *ballast)
{
    return ballast + sim->shapes[BALLAST] + 1 + SIM_RANKS;
}

void reference_check(const struct sim *sim, const void *model, const float *ballast, uint64_t step)
{
    if (step > SIM_STEPS ||
        memcmp(model, (const void *)&sim->reference[step], sizeof(struct model)) != 0)
        sim_fail(sim, "the state after %" PRIu64 " steps is not the reference's", step);
    uint32_t wrong = 0;
    for (uint64_t i = sim->blow_up_at != 0 && step >= sim->blow_up_at; i < sim->shapes[BALLAST];
         i++)
        wrong +=
            ballast[i] != (float)(step - min_u64(step, sim->thaw_at)) * sim->ballast_gradient[i];
    bool has_changed = sim->refreeze_at != 0 && step >= sim->refreeze_at;
    if (*ballast_frozen(sim, (float *)ballast) != (float)has_changed)
        sim_fail(sim, "the frozen tensor is wrong after %" PRIu64 " steps", step);
    if (wrong > 0)
        sim_fail(sim, "%u elements of the ballast are wrong after %" PRIu64 " steps", wrong, step);
}

void model_describe(const struct sim *sim, struct state *state, struct model *model, float *ballast)
{
    struct error error;
    struct entry entry = {ENTRY_TENSOR, .key = "model", .text = "",
                          .shape = &(uint64_t){sizeof *model / sizeof(float)}, .shape_count = 1};
    state_add(state, &entry, model, &error);
    entry.key = "ballast";
    entry.shape = (uint64_t *)&sim->shapes[BALLAST];
    state_add(state, &entry, ballast, &error);
    entry.key = "rounded";
    entry.shape = &(uint64_t){1};
    state_add(state, &entry, ballast + sim->shapes[BALLAST], &error);
    entry.key = "counts";
    entry.shape = &(uint64_t){SIM_RANKS};
    if (sim->spec.stream)
        state_add(state, &entry, ballast + sim->shapes[BALLAST] + 1, &error);
    entry.shape = &(uint64_t){SIM_COUNTS};
    if (sim->options.local_steps > 0)
        state_add(state, &entry, ballast_counts(sim, ballast), &error);
    struct entry frozen = {ENTRY_TENSOR, .key = "frozen", .text = "", .may_be_frozen = true};
    state->least_frozen = 1;
    if (sim->has_frozen)
        state_add(state, &frozen, ballast_frozen(sim, ballast), &error);
    entry.key = "padding";
    entry.dtype = DTYPE_U8;
    entry.shape = (uint64_t *)&sim->padding_size;
    state_add(state, &entry, sim->padding, &error);
}

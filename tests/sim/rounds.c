/* The toy model under local steps, where no sequential run says what its weights must be.
 *
 * It also counts how often each slot of each step has been in a result. In a merged state that is
 * once for every earlier step, but for the passes that are owed. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/tensor/sampler.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"
#include "worker/loop/local.h"
#include "worker/loop/sharded.h"

void rounds_choose_settings(struct sim *sim)
{
    static const uint32_t steps[] = {1, 2, 3, 4, 5, 8, 10, 16, 50};
    struct chance *chance = &sim->chance;
    sim->options.local_steps = steps[chance_in(chance, 0, COUNT_OF(steps) - 1)];
    sim->options.outer = (struct outer_settings){0.7, chance_percent(chance, 50) ? 0.5 : 0};
    sim->options.wire = (enum wire_type)chance_in(chance, 0, WIRE_TYPES - 1);
    sim->options.exact = sim->spec.stream = sim->spec.every_rank = false;
    sim->stream.is_used |= sim->seed % 8 == 3 && !sim->poison.in_slot;
    sim->has_slow_worker = chance_percent(chance, 30);
    /* A merge spreads any damage to all nodes alike. */
    sim->damage = NO_DAMAGE;
    sim->thaw_at = sim->refreeze_at = 0;
    sim->may_fail = sim->blow_up_at != 0;
}

void rounds_prepare(struct sim *sim)
{
    uint32_t segment = sim->spec.segments_count++;
    sim->shapes[segment] = SIM_COUNTS;
    sim->segments[segment] =
        (struct segment){"counts", ROLE_TOTAL, DTYPE_F32, &sim->shapes[segment], 1};
    EACH (each, &sim->spec, segments)
        each->bound = each->role != ROLE_GATHERED;
    sim->spec.local_steps = sim->options.local_steps;
}

static uint32_t counts_segment(const struct sim *sim)
{
    return sim->spec.segments_count - 1 - sim->stream.is_used;
}

static void bind(const struct sim *sim, struct loop *loop, struct model *model, float *ballast)
{
    parameters_at(&loop->parameters, DENSE)->values = (uint8_t *)model->dense;
    parameters_at(&loop->parameters, ROWS)->values = (uint8_t *)model->rows;
    parameters_at(&loop->parameters, BALLAST)->values = (uint8_t *)ballast;
    parameters_at(&loop->parameters, counts_segment(sim))->values =
        (uint8_t *)ballast_counts(sim, ballast);
}

void rounds_equip(const struct sim *sim, struct sim_worker *worker)
{
    bind(sim, &worker->loop, &worker->model, worker->ballast);
}

void rounds_count_pass(const struct sim *sim, struct loop *loop)
{
    float counts[SIM_COUNTS] = {0};
    for (uint32_t slot = loop->pass.begin; slot < loop->pass.end; slot++)
        counts[loop->pass_batch * SIM_SLOTS + slot] = 1;
    loop_add(loop, counts_segment(sim), counts);
}

void rounds_apply(const struct sim *sim, struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    float *counts = ballast_counts(sim, worker->ballast);
    float added[SIM_COUNTS] = {0};
    totals_read(&loop->layout, loop->totals, counts_segment(sim), added);
    for (size_t i = 0; i < SIM_COUNTS; i++)
        if ((counts[i] += added[i]) > 1)
            sim_fail(sim, "slot %zu of step %zu is trained on twice", i % SIM_SLOTS, i / SIM_SLOTS);
}

static void check_counts(const struct sim *sim, const struct loop *loop, const float *counts,
                         uint64_t steps)
{
    struct passes passes = ledger_record(sim)->passes;
    float all[SIM_COUNTS];
    memcpy(all, counts, sizeof all);
    EACH (pass, &loop->owed, passes)
        for (uint64_t slot = pass->first_slot; slot < pass->end_slot; slot++)
            all[pass->batch * SIM_SLOTS + slot]++;
    for (uint32_t i = 0; i < SIM_COUNTS; i++) {
        uint32_t slot = i % SIM_SLOTS;
        bool has_samples = slot < spec_slots(&sim->spec) &&
                           sampler_pass_count(&sim->spec, passes, i / SIM_SLOTS,
                                              (struct range){slot, slot + 1}) > 0 &&
                           sampler_count(&sim->spec, i / SIM_SLOTS, slot) > 0;
        if (has_samples && sim->stream.is_used)
            has_samples = sim->stream.samples[i / SIM_SLOTS][slot][0] != 0;
        if (has_samples && all[i] != (float)(i / SIM_SLOTS < steps))
            sim_fail(sim, "after %" PRIu64 " steps, slot %u of step %u has counted %g times", steps,
                     slot, i / SIM_SLOTS, all[i]);
    }
    if (steps == sim->length && loop->owed.passes_count > 0)
        sim_fail(sim, "the job has finished with passes that it owes");
}

static void check_state(struct sim *sim, const struct loop *loop, const struct model *model,
                        float *ballast, struct state_version version)
{
    check_counts(sim, loop, ballast_counts(sim, ballast), version.step);
    uint64_t digest = XXH3_64bits_withSeed(ballast, sim->shapes[BALLAST] * sizeof *ballast,
                                           XXH3_64bits(model, sizeof *model));
    /* A job that has lost its database may use a plan's number again. */
    if (sim->forgot || sim->wiped || sim->blow_up_at != 0)
        return;
    EACH (seen, sim, seen_states) {
        if (versions_equal(seen->version, version) && seen->digest != digest)
            sim_fail(sim, "the merged weights of step %" PRIu64 " differ", version.step);
        if (versions_equal(seen->version, version))
            return;
    }
    *APPEND(sim, seen_states) = (struct seen_state){version, digest};
}

void rounds_check_worker(struct sim *sim, struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    sim->furthest = max_u64(sim->furthest, loop->progress.state.step);
    sim->owed_passes += loop->owed.passes_count;
    if (!loop->progress.is_unmerged)
        check_state(sim, loop, &worker->model, worker->ballast, loop->progress.state);
}

void rounds_check_checkpoint(struct sim *sim, struct incoming *incoming,
                             struct state_version version)
{
    struct loop loop = {.incoming = *incoming};
    struct state state = {0};
    struct model model;
    float *ballast = ballast_new(sim);
    *incoming = (struct incoming){0};
    model_describe(sim, &state, &model, ballast);
    bind(sim, &loop, &model, ballast);
    if (!loop_init(&loop, &sim->spec, false, NULL) || !local_take_out(&loop) ||
        !sharded_take_out(&loop) || !state_load(&state, &loop.incoming, &loop.error))
        sim_fail(sim, "%s", loop.error.text);
    if (isnan(ballast[0]))
        sim_fail(sim, "the committed checkpoint of step %" PRIu64 " is not finite", version.step);
    check_state(sim, &loop, &model, ballast, version);
    loop_clear(&loop);
    state_clear(&state);
    free(ballast);
}

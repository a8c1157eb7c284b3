#include "worker/state/owed.h"

#include <stdlib.h>

#include "common/tensor/merge.h"
#include "common/tensor/sampler.h"

/* Counts from the round's first step. The passes are spread over the steps of a whole round or
 * epoch, and those that a shorter one does not reach stay owed. The job's last step has all that
 * are left. */
static uint64_t due_in(const struct owed *owed, struct owing_round round, uint32_t index)
{
    uint64_t steps = max_u64(round.spec->local_steps, 1);
    uint64_t delay = owed->is_delayed ? merge_overlap_steps(round.spec->local_steps) : 0;
    uint64_t span = delay > 0 ? steps - delay : min_u64(steps, spec_steps_per_epoch(round.spec));
    uint64_t due = delay + index * span / owed->passes_count;
    if (round.is_last)
        return 0;
    return due < steps - round.from % steps ? due : NEVER;
}

static uint32_t count_due_before(const struct owed *owed, struct owing_round round, uint64_t step)
{
    struct range open = {0, owed->passes_count};
    while (open.begin < open.end) {
        uint32_t middle = open.begin + range_length(open) / 2;
        if (due_in(owed, round, middle) < step - round.from)
            open.begin = middle + 1;
        else
            open.end = middle;
    }
    return open.begin;
}

struct range owed_due(const struct owed *owed, struct owing_round round, uint64_t step)
{
    return (struct range){count_due_before(owed, round, step),
                          count_due_before(owed, round, step + 1)};
}

/* Multiples of the golden ratio spread any run of passes evenly over the slots. */
uint32_t owed_slot(const struct spec *spec, uint32_t index)
{
    return (uint32_t)((uint64_t)(uint32_t)((index + 1) * 0x9e3779b9U) * spec_slots(spec) >> 32);
}

static uint64_t steps_done(const int64_t *header, uint32_t slot)
{
    return header[MERGE_DONE + slot] > 0 ? (uint64_t)header[MERGE_DONE + slot] : 0;
}

static bool append(struct owed *owed, uint32_t *capacity, struct owed_pass pass)
{
    if (owed->passes_count == *capacity) {
        struct owed_pass *grown =
            *capacity > INT32_MAX
                ? NULL
                : reallocarray(owed->passes, 2 * (size_t)*capacity + 1, sizeof pass);
        if (grown == NULL)
            return false;
        owed->passes = grown;
        *capacity = 2 * *capacity + 1;
    }
    owed->passes[owed->passes_count++] = pass;
    return true;
}

bool owed_update(struct owed *owed, struct owing_round round, const int64_t *header,
                 const struct pending_batches *pending)
{
    const struct spec *spec = round.spec;
    uint32_t slots = spec_slots(spec);
    uint32_t capacity = owed->passes_count;
    uint32_t kept = 0;
    struct passes passes = {(uint32_t)header[MERGE_LARGEST_PASS], header[MERGE_FIXED_PASSES] > 0};
    for (uint32_t i = 0; i < owed->passes_count; i++)
        if (due_in(owed, round, i) >= steps_done(header, owed_slot(spec, i)))
            owed->passes[kept++] = owed->passes[i];
    owed->passes_count = kept;
    owed->is_delayed = header[MERGE_OVERLAPS] > 0;
    for (struct range run = {0}; run.begin < slots; run.begin = run.end) {
        uint64_t done = steps_done(header, run.begin);
        while (run.end < slots && steps_done(header, run.end) == done)
            run.end++;
        for (uint64_t step = round.from + done; step < (uint64_t)header[MERGE_TO]; step++) {
            uint64_t batch = pending_batches_batch(pending, step);
            for (struct range left = run; range_length(left) > 0;) {
                struct range pass = passes_first(passes, left);
                struct range samples = sampler_pass_samples(spec, passes, batch, pass);
                if (range_length(samples) > 0 &&
                    !append(owed, &capacity,
                            (struct owed_pass){batch, pass.begin, pass.end, samples.begin,
                                               samples.end}))
                    return false;
                left.begin = pass.end;
            }
        }
    }
    return true;
}

static bool is_in_step(const struct owed_pass *pass, const struct spec *spec)
{
    struct range slots = {0, spec_slots(spec)};
    if (spec->shards > 0 && !(pass->first_slot < pass->end_slot && pass->end_slot <= slots.end))
        return false;
    return !spec->stream && pass->batch <= MAX_BYTES && pass->first_sample < pass->end_sample &&
           pass->end_sample <= sampler_pass_count(spec, (struct passes){0}, pass->batch, slots);
}

/* A stream keeps its readers, so only their passes may have changed. */
static bool append_readers(struct owed *owed, uint32_t *capacity, const struct spec *spec,
                           struct owed_pass pass)
{
    for (uint32_t slot = (uint32_t)pass.first_slot; slot < pass.end_slot; slot++) {
        struct range samples = sampler_pass_samples(spec, (struct passes){0}, pass.batch,
                                                    (struct range){slot, slot + 1});
        if (!append(owed, capacity,
                    (struct owed_pass){pass.batch, slot, slot + 1, samples.begin, samples.end}))
            return false;
    }
    return true;
}

static bool append_cut(struct owed *owed, uint32_t *capacity, const struct spec *spec,
                       struct owed_pass pass)
{
    uint64_t end = pass.end_sample;
    if (spec->merges && pass.first_slot < pass.end_slot && pass.end_slot <= spec_slots(spec))
        return append(owed, capacity, pass);
    if (spec->shards > 0)
        return append_readers(owed, capacity, spec, pass);
    for (; pass.first_sample < end; pass.first_sample = pass.end_sample) {
        uint64_t left = end - pass.first_sample;
        pass.end_sample =
            pass.first_sample + left / (spec->merges ? 1 : divide_up(left, spec->micro_batch));
        pass.first_slot = pass.first_sample / spec->micro_batch;
        pass.end_slot = spec->merges ? divide_up(end, spec->micro_batch) : pass.first_slot + 1;
        if (!append(owed, capacity, pass))
            return false;
    }
    return true;
}

bool owed_fit(struct owed *owed, const struct spec *spec, struct error *error)
{
    struct owed cut = {.is_delayed = owed->is_delayed};
    uint32_t capacity = 0;
    bool ok = true;
    for (uint32_t i = 0; ok && i < owed->passes_count; i++)
        ok = is_in_step(&owed->passes[i], spec)
                 ? append_cut(&cut, &capacity, spec, owed->passes[i]) ||
                       FAIL(error, "out of memory while loading a state")
                 : FAIL(error, "the state owes samples that this job's steps do not have; resume "
                               "it with the data and the batch size that it was made with");
    owed_clear(owed);
    *owed = cut;
    return ok;
}

void owed_clear(struct owed *owed)
{
    free(owed->passes);
    *owed = (struct owed){0};
}

/* A sharded stream of a few samples, and which of them each slot must get. */
#include <string.h>

#include "tests/sim/sim.h"
#include "worker/loop/sharded.h"

enum { MOST_IN_A_SHARD = 40 };

static uint64_t sample_id(uint32_t shard, uint64_t sample)
{
    return 1 + (uint64_t)shard * MOST_IN_A_SHARD + sample;
}

/* Lists the reader's samples plainly, and returns the steps that they take. */
static uint64_t list_reader(struct sim *sim, uint64_t epoch, uint32_t reader, uint64_t first_step,
                            uint32_t *times)
{
    struct sim_stream *stream = &sim->stream;
    uint32_t count = sampler_count(&sim->spec, 0, reader);
    uint64_t taken = 0;
    for (uint32_t part = 0; part < sampler_parts(&sim->spec); part++) {
        struct shard_part dealt = sampler_deal(&sim->spec, epoch, reader, part);
        for (uint64_t at = dealt.first; at < stream->lengths[dealt.shard]; at += dealt.stride) {
            uint64_t step = first_step + taken / count;
            if (step < SIM_STEPS)
                stream->samples[step][reader][taken % count] = sample_id(dealt.shard, at);
            times[sample_id(dealt.shard, at)]++;
            taken++;
        }
    }
    return divide_up(taken, count);
}

void stream_prepare(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    struct spec *spec = &sim->spec;
    spec->samples = 0;
    spec->shards = chance_in(chance, 1, SIM_SHARDS);
    spec->epochs = chance_in(chance, 1, 3);
    for (uint32_t shard = 0; shard < spec->shards; shard++)
        if (shard == 0 || chance_percent(chance, 70))
            sim->stream.lengths[shard] = chance_in(chance, 1, MOST_IN_A_SHARD);
    if (sim->stream.is_short) {
        spec->shards = spec->epochs = 1;
        sim->stream.lengths[0] = min_u64(5 * (uint64_t)spec->batch_size, MOST_IN_A_SHARD);
    }
    uint64_t steps = 0;
    for (uint64_t epoch = 0; epoch < spec->epochs; epoch++) {
        uint32_t times[1 + SIM_SHARDS * MOST_IN_A_SHARD] = {0};
        uint64_t longest = 0;
        for (uint32_t reader = 0; reader < spec_slots(spec); reader++)
            longest = max_u64(longest, list_reader(sim, epoch, reader, steps, times));
        for (uint32_t shard = 0; shard < spec->shards; shard++)
            for (uint64_t at = 0; at < sim->stream.lengths[shard]; at++)
                if (times[sample_id(shard, at)] != 1)
                    sim_fail(sim, "an epoch has a sample of shard %u not once", shard);
        steps += longest;
    }
    sim->length = min_u64(steps, SIM_STEPS);
    sim->stream.looks_ahead = chance_percent(chance, 70);
}

void stream_add_segment(struct sim *sim)
{
    uint32_t last = sim->spec.segments_count++;
    sim->segments[last] = sharded_segment(&sim->spec, &sim->shapes[last]);
}

/* Returns whether the sample is there. */
static bool read_at(const struct sim *sim, struct loop *loop, const struct reader_position *at)
{
    uint64_t length = sim->stream.lengths[at->dealt.shard];
    bool found = at->sample < length;
    if (!readers_learn(&loop->sharded.readers, at->dealt.shard,
                       length_fact(found ? at->sample + 1 : length, !found), &loop->error))
        sim_fail(sim, "%s", loop->error.text);
    return found;
}

/* Whether the steps so far must have shown where every reader is. */
static bool positions_are_known(const struct sim *sim)
{
    return sim->stream.looks_ahead && !sim->spec.async && sim->spec.local_steps == 0;
}

void stream_read_ahead(const struct sim *sim, struct sim_worker *worker)
{
    if (positions_are_known(sim))
        sim_fail(sim, "a worker has to read what others have read");
    read_at(sim, &worker->loop, &worker->loop.sharded.wanted);
}

static bool read_slot(const struct sim *sim, struct loop *loop, uint32_t slot)
{
    uint64_t step = sim->spec.async ? loop_step(loop) : loop->pass_batch;
    uint64_t samples[SIM_MICRO_BATCH + 1] = {0};
    uint32_t count = sampler_count(&sim->spec, step, slot);
    struct epoch_step place;
    struct reader_position at;
    if (step >= sim->length || !sharded_place_step(loop, step, &place))
        sim_fail(sim, "a worker is in step %" PRIu64 ", which the stream does not have", step);
    for (uint32_t n = 0;
         n < count + sim->stream.looks_ahead &&
         readers_locate(&loop->sharded.readers, place.epoch, slot, place.index * count + n, &at);) {
        if (read_at(sim, loop, &at))
            samples[n++] = sample_id(at.dealt.shard, at.sample);
        else if (n == 0 && step > 0 && positions_are_known(sim))
            sim_fail(sim, "a reader has gone back to a shard that it had finished");
    }
    if (memcmp(samples, sim->stream.samples[step][slot], count * sizeof *samples) != 0)
        sim_fail(sim, "slot %u of step %" PRIu64 " has the wrong samples", slot, step);
    return samples[0] != 0;
}

bool stream_read_pass(const struct sim *sim, struct sim_worker *worker)
{
    bool has_samples = false;
    for (uint32_t slot = worker->loop.pass.begin; slot < worker->loop.pass.end; slot++)
        has_samples |= read_slot(sim, &worker->loop, slot);
    return has_samples;
}

/* A worker would give such a batch back at once, and spin. */
void stream_check_lease(const struct sim *sim, const struct sim_worker *worker,
                        const struct step_lease *lease)
{
    const struct loop_async *async = &worker->loop.async;
    if (async->beyond_end && lease->serial == async->serial && lease->batch >= sim->length)
        sim_fail(sim, "a worker is given a second batch past the stream's end");
}

void stream_take_out(const struct sim *sim, struct incoming *incoming)
{
    struct tree *tree = incoming_tree(incoming);
    int64_t facts[SIM_SHARDS];
    tree->entries_count -= sim->spec.stream;
    if (sim->spec.shards == 0)
        return;
    incoming_read(incoming, tree->entries_count - 1, facts, NULL);
    tree->entries_count--;
    for (uint32_t shard = 0; shard < sim->spec.shards; shard++) {
        int64_t whole = length_fact(sim->stream.lengths[shard], true);
        if (facts[shard] % 2 == 1 ? facts[shard] != whole : facts[shard] > whole)
            sim_fail(sim, "a checkpoint has a wrong length for shard %u", shard);
    }
}

#include "common/tensor/sampler.h"

#include <xxhash.h>

#include "common/util/text.h"

enum purpose { FOR_ORDER, FOR_SLOT, FOR_STEP };
enum { ROUNDS = 8, MOST_DESCRIBED = 64 };

static uint64_t mix(uint64_t seed, uint64_t purpose, uint64_t a, uint64_t b)
{
    const uint64_t words[] = {purpose, a, b};
    return XXH3_64bits_withSeed(words, sizeof words, seed);
}

/* A Feistel network permutes the numbers of `2 * half` bits without a table. Applying it until the
 * value is back in range permutes just the samples. */
static uint64_t permute(uint64_t key, uint64_t samples, uint64_t position)
{
    /* Very narrow halves would make some orders much likelier than others. */
    unsigned half = 3;
    while ((uint64_t)1 << (2 * half) < samples)
        half++;
    uint64_t mask = ((uint64_t)1 << half) - 1;
    do {
        uint64_t left = position >> half;
        uint64_t right = position & mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t mixed = left ^ (mix(key, FOR_ORDER, round, right) & mask);
            left = right;
            right = mixed;
        }
        position = left << half | right;
    } while (position >= samples);
    return position;
}

static uint64_t step_position(const struct spec *spec, uint64_t step)
{
    return spec_step_in_order(spec, step) % spec_steps_per_epoch(spec) * spec->batch_size;
}

/* The samples of a step that come before a slot. */
static uint32_t samples_before(const struct spec *spec, struct passes passes, uint64_t step,
                               uint32_t slot)
{
    if (spec->stream)
        return 0;
    uint32_t slots = spec_slots(spec);
    /* Readers that take alike also end together. */
    if (spec->shards > 0)
        return slot >= slots ? spec->batch_size
                             : spec->batch_size / slots * slot +
                                   (uint32_t)min_u64(slot, spec->batch_size % slots);
    uint64_t in_step = min_u64(spec->batch_size, spec->samples - step_position(spec, step));
    uint64_t before = min_u64((uint64_t)slot * spec->micro_batch, in_step);
    /* A pass that would have only the epoch's last sample takes the one before it too. */
    bool takes_one_more = passes_avoid_single(passes) && in_step < spec->batch_size && before > 0 &&
                          before + 1 == in_step;
    return (uint32_t)(before - takes_one_more);
}

struct range sampler_pass_samples(const struct spec *spec, struct passes passes, uint64_t step,
                                  struct range slots)
{
    return (struct range){samples_before(spec, passes, step, slots.begin),
                          samples_before(spec, passes, step, slots.end)};
}

uint32_t sampler_pass_count(const struct spec *spec, struct passes passes, uint64_t step,
                            struct range slots)
{
    return range_length(slots) == 0 ? 0
                                    : range_length(sampler_pass_samples(spec, passes, step, slots));
}

uint32_t sampler_count(const struct spec *spec, uint64_t step, uint32_t slot)
{
    return sampler_pass_count(spec, (struct passes){0}, step, (struct range){slot, slot + 1});
}

static void fill_from(const struct spec *spec, uint64_t step, uint32_t before, uint32_t count,
                      uint64_t *indices)
{
    uint64_t key =
        mix(spec->seed, FOR_ORDER, spec_step_in_order(spec, step) / spec_steps_per_epoch(spec), 0);
    uint64_t first = step_position(spec, step) + before;
    for (uint32_t i = 0; i < count; i++)
        indices[i] = spec->shuffle ? permute(key, spec->samples, first + i) : first + i;
}

void sampler_fill_samples(const struct spec *spec, uint64_t step, struct range samples,
                          uint64_t *indices)
{
    fill_from(spec, step, samples.begin, range_length(samples), indices);
}

void sampler_fill(const struct spec *spec, struct passes passes, uint64_t step, struct range slots,
                  uint64_t *indices)
{
    fill_from(spec, step, samples_before(spec, passes, step, slots.begin),
              sampler_pass_count(spec, passes, step, slots), indices);
}

struct strbuf sampler_name_pass(struct range slots)
{
    struct strbuf name;
    if (range_length(slots) > 1)
        strbuf_set(&name, "the pass of slots %u to %u", slots.begin, slots.end - 1);
    else
        strbuf_set(&name, "slot %u", slots.begin);
    return name;
}

struct strbuf sampler_describe(const struct spec *spec, struct passes passes, uint64_t step,
                               struct range slots)
{
    uint64_t indices[MOST_DESCRIBED];
    uint32_t count = sampler_pass_count(spec, passes, step, slots);
    uint32_t shown = (uint32_t)min_u64(count, MOST_DESCRIBED);
    struct strbuf list = {"a batch of its own"};
    if (spec->shards > 0 && range_length(slots) > 1)
        strbuf_set(&list, "a batch of the stream's readers %u to %u", slots.begin, slots.end - 1);
    else if (spec->shards > 0)
        strbuf_set(&list, "a batch of the stream's reader %u", slots.begin);
    if (!spec_is_indexable(spec))
        return list;
    fill_from(spec, step, samples_before(spec, passes, step, slots.begin), shown, indices);
    strbuf_set(&list, "sample%s", plural(count));
    for (uint32_t i = 0; i < shown; i++)
        strbuf_set(&list, "%s%s %" PRIu64, list.text, i > 0 ? "," : "", indices[i]);
    if (shown < count)
        strbuf_set(&list, "%s and %u more", list.text, count - shown);
    return list;
}

uint32_t sampler_parts(const struct spec *spec)
{
    return (uint32_t)divide_up(spec->shards, spec_slots(spec));
}

/* The shards that are left over come first, each for a run of readers. Those then begin it
 * together, so a worker that has several of them needs to read it only once. */
struct shard_part sampler_deal(const struct spec *spec, uint64_t epoch, uint32_t reader,
                               uint32_t part)
{
    uint32_t readers = spec_slots(spec);
    uint32_t left_over = spec->shards % readers;
    struct shard_part dealt = {.stride = 1};
    if (left_over > 0 && part == 0) {
        dealt.shard = reader * left_over / readers;
        uint32_t begin = (uint32_t)divide_up((uint64_t)dealt.shard * readers, left_over);
        dealt.first = reader - begin;
        dealt.stride =
            (uint32_t)divide_up((uint64_t)(dealt.shard + 1) * readers, left_over) - begin;
    } else {
        dealt.shard = left_over + (part - (left_over > 0)) * readers + reader;
    }
    if (spec->shuffle)
        dealt.shard =
            (uint32_t)permute(mix(spec->seed, FOR_ORDER, epoch, 0), spec->shards, dealt.shard);
    return dealt;
}

uint64_t sampler_slot_seed(const struct spec *spec, uint64_t step, uint32_t slot)
{
    return mix(spec->seed, FOR_SLOT, step, slot);
}

uint64_t sampler_step_seed(const struct spec *spec, uint64_t step)
{
    return mix(spec->seed, FOR_STEP, step, 0);
}

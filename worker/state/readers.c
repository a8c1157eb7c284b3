#include "worker/state/readers.h"

#include <stdlib.h>

struct reader_cursor {
    uint64_t epoch;
    uint32_t part;
    uint64_t before; /* The samples of the reader's earlier parts. */
};

bool readers_init(struct readers *readers, const struct spec *spec)
{
    *readers = (struct readers){spec, calloc(spec->shards, sizeof *readers->facts), spec->shards,
                                .cursors = calloc(spec_slots(spec), sizeof *readers->cursors)};
    return readers->facts != NULL && readers->cursors != NULL;
}

void readers_clear(struct readers *readers)
{
    free(readers->facts);
    free(readers->cursors);
    *readers = (struct readers){0};
}

static bool is_whole(int64_t fact)
{
    return fact % 2 == 1;
}

static uint64_t samples_in(int64_t fact)
{
    return (uint64_t)fact / 2;
}

bool readers_learn(struct readers *readers, uint32_t shard, int64_t fact, struct error *error)
{
    int64_t known = readers->facts[shard];
    if (fact == known || fact <= 0)
        return true;
    int64_t less = fact < known ? fact : known;
    int64_t more = fact < known ? known : fact;
    if (is_whole(less))
        return FAIL(error,
                    "shard %u of the stream has ended after %" PRIu64 " samples, and at another "
                    "time has given %" PRIu64 "%s; let each shard give the same samples whenever "
                    "it is read, and start a new job for other data",
                    shard, samples_in(less), samples_in(more), is_whole(more) ? "" : " or more");
    readers->unended -= is_whole(more) && !is_whole(known);
    readers->facts[shard] = more;
    return true;
}

uint64_t readers_seen(const struct readers *readers, uint32_t shard)
{
    return samples_in(readers->facts[shard]);
}

uint64_t readers_length(const struct readers *readers, uint32_t shard)
{
    return is_whole(readers->facts[shard]) ? samples_in(readers->facts[shard]) : NEVER;
}

static uint64_t samples_of_part(struct shard_part dealt, uint64_t length)
{
    return length <= dealt.first ? 0 : divide_up(length - dealt.first, dealt.stride);
}

bool readers_locate(struct readers *readers, uint64_t epoch, uint32_t reader, uint64_t offset,
                    struct reader_position *position)
{
    struct reader_cursor *cursor = &readers->cursors[reader];
    if (cursor->epoch != epoch || cursor->before > offset)
        *cursor = (struct reader_cursor){epoch};
    for (; cursor->part < sampler_parts(readers->spec); cursor->part++) {
        struct shard_part dealt = sampler_deal(readers->spec, epoch, reader, cursor->part);
        uint64_t length = readers_length(readers, dealt.shard);
        uint64_t taken = offset - cursor->before;
        if (length == NEVER || taken < samples_of_part(dealt, length)) {
            *position = (struct reader_position){reader, cursor->part, offset, dealt,
                                                 dealt.first + taken * dealt.stride};
            return true;
        }
        cursor->before += samples_of_part(dealt, length);
    }
    return false;
}

/* An epoch lasts until its last reader has ended. */
static uint64_t count_steps(const struct readers *readers, uint64_t epoch)
{
    const struct spec *spec = readers->spec;
    uint64_t steps = 0;
    for (uint32_t reader = 0; reader < spec_slots(spec); reader++) {
        uint64_t samples = 0;
        for (uint32_t part = 0; part < sampler_parts(spec); part++) {
            struct shard_part dealt = sampler_deal(spec, epoch, reader, part);
            samples += samples_of_part(dealt, readers_length(readers, dealt.shard));
        }
        steps = max_u64(steps, divide_up(samples, sampler_count(spec, 0, reader)));
    }
    return steps;
}

/* Some shard has not been read to its end, so its reader is still in the first epoch, or has only
 * just ended. */
static enum step_search find_in_first_epoch(struct readers *readers, uint64_t step,
                                            struct epoch_step *found,
                                            struct reader_position *wanted)
{
    *found = (struct epoch_step){.index = step};
    if (step == 0)
        return STEP_FOUND;
    for (uint32_t reader = spec_slots(readers->spec); reader-- > 0;) {
        uint64_t offset = step * sampler_count(readers->spec, 0, reader);
        if (readers_locate(readers, 0, reader, offset, wanted) &&
            wanted->sample < readers_seen(readers, wanted->dealt.shard))
            return STEP_FOUND;
    }
    return STEP_UNKNOWN;
}

enum step_search readers_find_step(struct readers *readers, uint64_t step, struct epoch_step *found,
                                   struct reader_position *wanted)
{
    if (readers->unended > 0)
        return find_in_first_epoch(readers, step, found, wanted);
    if (readers->steps == 0 && (readers->steps = count_steps(readers, 0)) == 0)
        return STEP_NO_SAMPLES;
    while (step < readers->first_step) {
        readers->steps = count_steps(readers, --readers->epoch);
        readers->first_step -= readers->steps;
    }
    while (step - readers->first_step >= readers->steps) {
        if (readers->epoch + 1 == readers->spec->epochs)
            return STEP_BEYOND_END;
        readers->first_step += readers->steps;
        readers->steps = count_steps(readers, ++readers->epoch);
    }
    uint64_t index = step - readers->first_step;
    *found = (struct epoch_step){readers->epoch, index, index + 1 == readers->steps};
    return STEP_FOUND;
}

uint64_t readers_total_steps(const struct readers *readers)
{
    bool is_known = readers->steps > 0 && readers->epoch + 1 == readers->spec->epochs;
    return is_known ? readers->first_step + readers->steps : 0;
}

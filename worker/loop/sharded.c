#include "worker/loop/sharded.h"

#include <stdlib.h>
#include <string.h>

#include "worker/loop/mode.h"

/* Of the segment, and of the state's entry. */
#define NAME "(lengths of the shards)"

/* Servers take no maximum, so there each push overwrites the last. That can only lose facts. */
struct segment sharded_segment(const struct spec *spec, uint64_t *shape)
{
    *shape = spec->shards;
    return spec->async ? (struct segment){NAME, ROLE_AVERAGE, DTYPE_F64, shape, 1, .bound = true}
                       : (struct segment){NAME,      ROLE_MAXIMUM,
                                          DTYPE_I64, shape,
                                          1,         .bound = spec->local_steps > 0};
}

static uint32_t shards_of(const struct loop *loop)
{
    return loop->layout.spec->shards;
}

static uint32_t segment_of(const struct loop *loop)
{
    return loop->layout.spec->segments_count - 1;
}

bool sharded_init(struct loop *loop)
{
    struct sharded *sharded = &loop->sharded;
    if (shards_of(loop) == 0)
        return true;
    sharded->of_state = calloc(shards_of(loop), sizeof *sharded->of_state);
    sharded->of_result = calloc(shards_of(loop), sizeof *sharded->of_result);
    sharded->on_servers = calloc(shards_of(loop), sizeof *sharded->on_servers);
    if (loop->layout.spec->async)
        loop->parameters.items[segment_of(loop)].values = (uint8_t *)sharded->on_servers;
    if (loop->spec->local_steps > 0)
        loop->parameters.items[segment_of(loop)].values = (uint8_t *)sharded->of_state;
    return readers_init(&sharded->readers, loop->layout.spec) && sharded->of_state != NULL &&
           sharded->of_result != NULL && sharded->on_servers != NULL;
}

void sharded_clear(struct sharded *sharded)
{
    readers_clear(&sharded->readers);
    free(sharded->of_state);
    free(sharded->of_result);
    free(sharded->on_servers);
    *sharded = (struct sharded){0};
}

static void tell_length(struct loop *loop)
{
    uint64_t steps = readers_total_steps(&loop->sharded.readers);
    if (steps == 0 || loop->sharded.has_told_length)
        return;
    loop->sharded.has_told_length = true;
    loop_tell(loop, (struct message){MSG_LENGTH, .length = {steps}});
}

enum loop_action sharded_admit_step(struct loop *loop, uint64_t step)
{
    struct sharded *sharded = &loop->sharded;
    struct epoch_step place = {0};
    if (shards_of(loop) == 0)
        return LOOP_STEP;
    enum step_search search = readers_find_step(&sharded->readers, step, &place, &sharded->wanted);
    tell_length(loop);
    /* A local step's result lacks the other nodes' facts, so it would not say if the epoch ends. */
    if (search == STEP_FOUND && loop->spec->local_steps > 0 && sharded->readers.unended > 0)
        search = readers_find_step(&sharded->readers, step + 1, &place, &sharded->wanted);
    if (search == STEP_FOUND)
        loop->progress.epoch = place.epoch;
    if (search != STEP_NO_SAMPLES)
        return search == STEP_FOUND ? LOOP_STEP : search == STEP_UNKNOWN ? LOOP_READ : LOOP_WAIT;
    error_set(&loop->error, "the stream has no samples in any of its shards; check the data");
    sharded->is_unsound = true;
    return LOOP_BROKEN;
}

bool sharded_place_step(struct loop *loop, uint64_t step, struct epoch_step *place)
{
    struct reader_position wanted;
    uint64_t per_epoch = spec_steps_per_epoch(loop->layout.spec);
    uint64_t at = spec_step_in_order(loop->layout.spec, step);
    *place = (struct epoch_step){at / per_epoch, at % per_epoch, (at + 1) % per_epoch == 0};
    return shards_of(loop) == 0 ||
           readers_find_step(&loop->sharded.readers, step, place, &wanted) == STEP_FOUND;
}

bool sharded_is_last_step(struct loop *loop, uint64_t step)
{
    struct epoch_step place;
    return step + 1 >= loop->spec->total_steps ||
           (shards_of(loop) > 0 && sharded_place_step(loop, step, &place) && place.ends_epoch &&
            place.epoch + 1 == loop->spec->epochs);
}

bool sharded_may_have_samples(struct loop *loop, struct range pass)
{
    const struct spec *spec = loop->layout.spec;
    struct epoch_step place;
    struct reader_position position;
    uint64_t batch = loop->pass_batch;
    if (shards_of(loop) == 0)
        return sampler_pass_count(spec, loop->assign.passes, batch, pass) > 0;
    if (!sharded_place_step(loop, batch, &place))
        return false;
    for (uint32_t reader = pass.begin; reader < pass.end; reader++)
        if (readers_locate(&loop->sharded.readers, place.epoch, reader,
                           place.index * sampler_count(spec, batch, reader), &position))
            return true;
    return false;
}

void sharded_contribute(struct loop *loop)
{
    const struct sharded *sharded = &loop->sharded;
    size_t size = shards_of(loop) * sizeof *sharded->of_state;
    if (size > 0 && !loop->mode->has_servers &&
        memcmp(sharded->readers.facts, sharded->of_state, size) != 0)
        accumulator_add(&loop->accumulator, segment_of(loop), sharded->readers.facts);
}

static void copy_for_servers(struct loop *loop)
{
    for (uint32_t shard = 0; shard < shards_of(loop); shard++)
        loop->sharded.on_servers[shard] = (double)loop->sharded.readers.facts[shard];
}

bool sharded_write(struct loop *loop)
{
    if (shards_of(loop) == 0 || !loop->mode->has_servers)
        return true;
    if (!parameters_begin_writing(&loop->parameters, segment_of(loop), &loop->pool, &loop->error))
        return false;
    copy_for_servers(loop);
    accumulator_add(&loop->parameters.written, segment_of(loop), loop->sharded.on_servers);
    return true;
}

static bool learn(struct loop *loop, const int64_t *facts)
{
    struct sharded *sharded = &loop->sharded;
    for (uint32_t shard = 0; shard < shards_of(loop) && !sharded->is_unsound; shard++)
        sharded->is_unsound = !readers_learn(&sharded->readers, shard, facts[shard], &loop->error);
    return !sharded->is_unsound;
}

bool sharded_take_result(struct loop *loop)
{
    struct sharded *sharded = &loop->sharded;
    sharded->result_has_facts =
        shards_of(loop) > 0 &&
        totals_read(&loop->layout, loop->totals, segment_of(loop), sharded->of_result);
    return !sharded->result_has_facts || learn(loop, sharded->of_result);
}

bool sharded_take_merge(struct loop *loop, struct span merge)
{
    struct sharded *sharded = &loop->sharded;
    if (shards_of(loop) == 0)
        return true;
    memcpy(sharded->of_result,
           span_bytes(merge) + loop->local.outer.layout.offsets[segment_of(loop)],
           shards_of(loop) * sizeof *sharded->of_result);
    return learn(loop, sharded->of_result);
}

bool sharded_take_pulled(struct loop *loop)
{
    struct sharded *sharded = &loop->sharded;
    for (uint32_t shard = 0; shard < shards_of(loop); shard++) {
        double fact = sharded->on_servers[shard];
        sharded->of_result[shard] = fact > 0 && fact < 0x1p53 ? (int64_t)fact : 0;
    }
    return learn(loop, sharded->of_result);
}

void sharded_apply_result(struct loop *loop)
{
    struct sharded *sharded = &loop->sharded;
    for (uint32_t shard = 0; sharded->result_has_facts && shard < shards_of(loop); shard++)
        if (sharded->of_result[shard] > sharded->of_state[shard])
            sharded->of_state[shard] = sharded->of_result[shard];
    sharded->result_has_facts = false;
}

bool sharded_take_out(struct loop *loop)
{
    struct tree *tree = incoming_tree(&loop->incoming);
    const struct entry *last = &tree->entries[tree->entries_count - 1];
    if (shards_of(loop) == 0)
        return true;
    if (last->kind != ENTRY_TENSOR || last->parent != 0 || strcmp(last->key, NAME) != 0 ||
        last->dtype != DTYPE_I64 || entry_size(last) != shards_of(loop) * sizeof(int64_t))
        return FAIL(&loop->error, "the state lacks the lengths of the stream's shards; resume "
                                  "from another checkpoint");
    incoming_read(&loop->incoming, tree->entries_count - 1, loop->sharded.of_state, NULL);
    tree->entries_count--;
    if (!learn(loop, loop->sharded.of_state))
        return false;
    copy_for_servers(loop);
    return true;
}

/* Replicas must agree, so they save only what the results have said. */
bool sharded_put_in(struct loop *loop, struct state *state)
{
    uint64_t shape = shards_of(loop);
    struct entry entry = {ENTRY_TENSOR,       .key = NAME,     .text = "",
                          .dtype = DTYPE_I64, .shape = &shape, .shape_count = 1};
    int64_t *facts = loop->mode->has_servers ? loop->sharded.readers.facts : loop->sharded.of_state;
    return shape == 0 || state_add(state, &entry, facts, &loop->error) != 0;
}

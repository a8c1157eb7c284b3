/* Any messages for a worker's loop, which runs after each unless `who` is odd. Its program may also
 * leave, or begin a map of `detail` calls. The setup is its spec, and `detail` there is the number
 * of steps between its regular maps. With an odd `who` it has a GPU. */
#include <stdlib.h>
#include <utlist.h>

#include "tests/fuzz/scene.h"
#include "tests/fuzz/specimen.h"
#include "tests/support/host_device.h"
#include "worker/loop/loop.h"

/* The recorded answers are for maps of the simulator's size. */
enum { REGULAR_CALLS = 5, CALLS_LIMIT = 8, ARRAYS = 1 + MAX_MOMENTS };

struct program {
    struct loop loop;
    struct state state;
    uint32_t map_every;
    bool over;
};

/* An NCCL whose peers send nothing. Each thing takes it one poll. */
static enum nccl_status join(struct device *device, uint8_t id[COMMUNICATOR_ID_SIZE], uint32_t rank,
                             uint32_t size)
{
    expect(device != NULL && id != NULL && rank < size, "the rank exists");
    return NCCL_STATUS_BUSY;
}

static enum nccl_status communicate(struct device *device, const struct collective_call *calls,
                                    size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (calls[i].in != NULL && calls[i].out != NULL && calls[i].in != calls[i].out)
            device->copy(device, calls[i].out, calls[i].in, calls[i].size);
    return NCCL_STATUS_BUSY;
}

static enum nccl_status finish(struct device *device)
{
    return device->failed ? NCCL_STATUS_FAILED : NCCL_STATUS_DONE;
}

static void abort_nccl(struct device *device)
{
    (void)device;
}

static enum loop_action next_turn(struct loop *loop)
{
    if (loop->map.open)
        return loop_next_call(loop);
    if (loop->phase == PHASE_APPLY && loop->async.pushed && !loop->async.settled)
        return loop_next_verdict(loop);
    return loop->phase == PHASE_INNER ? loop_next_slot(loop) : loop_next_step(loop);
}

/* Each shard ends where it has been seen to, which contradicts no message before. */
static void read_ahead(struct loop *loop)
{
    struct readers *readers = &loop->sharded.readers;
    uint32_t shard = loop->sharded.wanted.dealt.shard;
    expect(readers_length(readers, shard) == NEVER, "the wanted shard's end is not known");
    int64_t fact = length_fact(readers_seen(readers, shard), true);
    expect(readers_learn(readers, shard, fact, &loop->error), "the shard's end is taken");
}

/* False when the program has to wait, or has come to the end. */
static bool take_action(struct program *program)
{
    struct loop *loop = &program->loop;
    enum loop_action next_action = next_turn(loop);
    program->over = next_action == LOOP_BROKEN ||
                    (next_action == LOOP_SAVE && !loop_save(loop, &program->state)) ||
                    (next_action == LOOP_VALUES && !loop_use_values(loop));
    if (next_action == LOOP_LOAD) {
        /* It goes on even if the state does not fit, as a program with manual state may. */
        state_load(&program->state, &loop->incoming, &loop->error);
        loop_loaded(loop);
    }
    if (next_action == LOOP_READ)
        read_ahead(loop);
    if (next_action == LOOP_SLOT) {
        expect(loop->pass.end <= spec_slots(loop->layout.spec), "the slot exists");
        specimen_compute(&loop->accumulator, loop->pass.begin);
    }
    if (next_action == LOOP_RESULT && loop->layout.spec->async && !loop->async.pushed) {
        loop_async_push(loop, NULL);
        return true;
    }
    if (next_action == LOOP_RESULT)
        specimen_apply(&loop->layout, loop->totals);
    if (next_action == LOOP_RESULT && program->map_every > 0 &&
        loop->progress.state.step % program->map_every == 0)
        loop_open_map(loop, (struct map_order){REGULAR_CALLS});
    if (next_action == LOOP_CALL)
        expect(loop->map.index < loop->map.calls, "the call exists");
    if (next_action == LOOP_MAPPED)
        expect(loop->map.done.values_count == loop->map.calls, "each call has a value");
    expect_all_readable(&loop->outbox);
    return !program->over && next_action != LOOP_WAIT && next_action != LOOP_END;
}

static void take_cue(struct program *program, const struct cue *cue)
{
    struct loop *loop = &program->loop;
    struct message *message = cue->kind % LOOP_CUES == LOOP_MESSAGE ? cue_message(cue) : NULL;
    if (message != NULL)
        DL_APPEND(loop->inbox, message);
    if (cue->kind % LOOP_CUES == LOOP_LEAVE && loop->end == NULL) {
        loop_abort(loop);
        loop_leave(loop, cue->detail % 2 == 1);
    }
    if (cue->kind % LOOP_CUES == LOOP_MAP && loop->phase != PHASE_INNER && !loop->map.open)
        loop_open_map(loop, (struct map_order){cue->detail % CALLS_LIMIT, cue->who % 3});
    while (cue->who % 2 == 0 && take_action(program))
        continue;
}

/* Returns the parameters' memory, in which each array is an allocation of its own. */
static void **bind_parameters(struct parameters *parameters, const struct spec *spec)
{
    void **arrays = xcalloc((size_t)spec->segments_count * ARRAYS + 1, sizeof *arrays);
    for (uint32_t i = 0; (spec->async || spec->local_steps > 0) && i < spec->segments_count; i++) {
        const struct segment *segment = &spec->segments[i];
        void **own = arrays + (size_t)i * ARRAYS;
        for (uint32_t j = 0; segment->bound && j <= segment->moments; j++)
            own[j] = xcalloc(segment_elements(segment), dtype_size(segment->dtype));
        *parameters_at(parameters, i) = (struct parameter){0, own[0], {own[1], own[2]}};
    }
    return arrays;
}

static void play(const struct scene *scene)
{
    if (scene->setup_count == 0)
        return;
    struct message *setup = or_abort(cue_message(scene->setup));
    struct program program = {.map_every = scene->setup->detail};
    specimen_state(&program.state);
    struct device device = host_device(true);
    device.join = join;
    device.communicate = communicate;
    device.poll = finish;
    device.abort = abort_nccl;
    void **arrays = bind_parameters(&program.loop.parameters, &setup->applicant.spec);
    loop_init(&program.loop, &setup->applicant.spec, false,
              scene->setup->who % 2 == 1 ? &device : NULL);
    EACH (cue, scene, cues)
        if (!program.over)
            take_cue(&program, cue);
    loop_clear(&program.loop);
    state_clear(&program.state);
    for (size_t i = 0; i < (size_t)setup->applicant.spec.segments_count * ARRAYS; i++)
        free(arrays[i]);
    free((void *)arrays);
    message_unref(setup);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}

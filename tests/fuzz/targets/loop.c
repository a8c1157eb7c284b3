/* Any messages for a worker's loop, which runs after each unless `who` is odd. Its program may also
 * leave, or begin a map of `detail` calls. The setup is its spec, and `detail` there is the number
 * of steps between its regular maps. */
#include <utlist.h>

#include "tests/fuzz/scene.h"
#include "tests/fuzz/specimen.h"
#include "worker/loop.h"

/* The recorded answers are for maps of the simulator's size. */
enum { REGULAR_CALLS = 5, CALLS_LIMIT = 8 };

struct program {
    struct loop loop;
    struct state state;
    uint32_t map_every;
    bool over;
};

static enum loop_turn next_turn(struct loop *loop)
{
    if (loop->map.open)
        return loop_next_call(loop);
    return loop->phase == PHASE_INNER ? loop_next_slot(loop) : loop_next_step(loop);
}

/* False when the program has to wait, or has come to the end. */
static bool take_turn(struct program *program)
{
    struct loop *loop = &program->loop;
    enum loop_turn turn = next_turn(loop);
    program->over = turn == TURN_BROKEN || (turn == TURN_SAVE && !loop_save(loop, &program->state));
    if (turn == TURN_LOAD) {
        /* It goes on even if the state does not fit, as a program with manual state may. */
        state_load(&program->state, &loop->incoming, &loop->error);
        loop_loaded(loop);
    }
    if (turn == TURN_SLOT) {
        expect(loop->slot < spec_slots(loop->layout.spec), "the slot exists");
        specimen_compute(&loop->accumulator, loop->slot);
    }
    if (turn == TURN_RESULT)
        specimen_apply(&loop->layout, loop->totals);
    if (turn == TURN_RESULT && program->map_every > 0 &&
        loop->progress.state.step % program->map_every == 0)
        loop_open_map(loop, REGULAR_CALLS, false);
    if (turn == TURN_CALL)
        expect(loop->map.index < loop->map.calls, "the call exists");
    if (turn == TURN_MAPPED)
        expect(loop->map.done.values_count == loop->map.calls, "each call has a value");
    expect_all_readable(&loop->outbox);
    return !program->over && turn != TURN_WAIT && turn != TURN_END;
}

static void take_cue(struct program *program, const struct cue *cue)
{
    struct loop *loop = &program->loop;
    struct message *message = cue->kind % LOOP_CUES == LOOP_MESSAGE ? cue_message(cue) : NULL;
    if (message != NULL)
        DL_APPEND(loop->inbox, message);
    if (cue->kind % LOOP_CUES == LOOP_LEAVE && loop->end == NULL)
        loop_leave(loop, cue->detail % 2 == 1);
    if (cue->kind % LOOP_CUES == LOOP_MAP && loop->phase != PHASE_INNER && !loop->map.open)
        loop_open_map(loop, cue->detail % CALLS_LIMIT, false);
    while (cue->who % 2 == 0 && take_turn(program))
        continue;
}

static void play(const struct scene *scene)
{
    if (scene->setup_count == 0)
        return;
    struct message *setup = must(cue_message(scene->setup));
    struct program program = {.map_every = scene->setup->detail};
    specimen_state(&program.state);
    loop_init(&program.loop, &setup->spec, false);
    EACH (cue, scene, cues)
        if (!program.over)
            take_cue(&program, cue);
    loop_clear(&program.loop);
    state_clear(&program.state);
    message_unref(setup);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    return scene_play(data, size, play);
}

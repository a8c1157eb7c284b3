/* The simulated workers, and the sequential reference that they are checked against.
 *
 * Each gradient depends on the whole state and on its samples, so a slot that is lost, counted
 * twice or computed on another state changes the bits from then on. */
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "checkpoint/format.h"
#include "common/folder.h"
#include "common/must.h"
#include "tests/sim/sim.h"
#include "worker/sampler.h"

enum { DENSE, ROWS, BALLAST, MAX_MICRO_BATCH = 4 };

struct gradient {
    struct model sum;
    float weight;
    uint64_t row;
};

/* Without --exact the values are whole numbers, which add up alike in any order. */
static struct gradient gradient_of(const struct sim *sim, const struct model *model, uint64_t step,
                                   uint32_t slot)
{
    uint64_t indices[MAX_MICRO_BATCH] = {0};
    sampler_fill(&sim->spec, step, slot, indices);
    struct chance values = {
        XXH3_64bits_withSeed(indices, sizeof indices, XXH3_64bits(model, sizeof *model))};
    struct gradient gradient = {.weight = (float)sampler_count(&sim->spec, step, slot),
                                .row = chance_in(&values, 0, SIM_ROWS - 1)};
    float unit = sim->options.exact ? 0.001F : 1;
    for (size_t i = 0; i < COUNT_OF(model->dense); i++)
        gradient.sum.dense[i] = unit * (float)chance_in(&values, 1, 9999);
    gradient.sum.rows[gradient.row] = unit * (float)chance_in(&values, 1, 9999);
    return gradient;
}

static void add_scaled(struct model *to, const struct model *from, float factor, float divisor)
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
        struct gradient leaf = gradient_of(sim, &sim->reference[step], step, first);
        add_scaled(&sum.sum, &leaf.sum, leaf.weight, 1);
        sum.weight = leaf.weight;
        return sum;
    }
    sum = sum_of(sim, step, first, size / 2);
    struct gradient right = sum_of(sim, step, first + size / 2, size / 2);
    add_scaled(&sum.sum, &right.sum, 1, 1);
    sum.weight += right.weight;
    return sum;
}

void trainer_prepare(struct sim *sim)
{
    struct chance *chance = &sim->chance;
    sim->shapes[DENSE] = COUNT_OF(sim->reference[0].dense);
    sim->shapes[ROWS] = SIM_ROWS;
    /* Now and then, enough for several chunks and for several pieces of a transfer. */
    sim->shapes[BALLAST] = chance_percent(chance, 4) ? chance_in(chance, 20000, 150000) : 1;
    sim->segments[DENSE] =
        (struct segment){"dense", ROLE_GRADIENT, DTYPE_F32, &sim->shapes[DENSE], 1};
    sim->segments[ROWS] =
        (struct segment){"rows", ROLE_SPARSE_GRADIENT, DTYPE_F32, &sim->shapes[ROWS], 1};
    sim->segments[BALLAST] =
        (struct segment){"ballast", ROLE_GRADIENT, DTYPE_F32, &sim->shapes[BALLAST], 1};
    sim->spec = (struct spec){.seed = sim->seed,
                              .samples = chance_in(chance, 30, 200),
                              .total_steps = SIM_STEPS,
                              .micro_batch = chance_in(chance, 1, MAX_MICRO_BATCH),
                              .shuffle = true,
                              .segments = sim->segments,
                              .segments_count = COUNT_OF(sim->segments)};
    sim->spec.batch_size = chance_in(chance, sim->spec.micro_batch, 12 * sim->spec.micro_batch);
    for (uint64_t step = 0; step < SIM_STEPS; step++) {
        struct gradient sum = sum_of(sim, step, 0, 16);
        sim->reference[step + 1] = sim->reference[step];
        add_scaled(&sim->reference[step + 1], &sum.sum, 1, sum.weight);
    }
}

static void check_model(const struct sim *sim, const void *model, const float *ballast,
                        uint64_t step)
{
    if (step > SIM_STEPS ||
        memcmp(model, (const void *)&sim->reference[step], sizeof(struct model)) != 0)
        sim_fail(sim, "the state after %" PRIu64 " steps is not the reference's", step);
    for (uint64_t i = 0; i < sim->shapes[BALLAST]; i++)
        if (ballast[i] != (float)(step * (i % 251)))
            sim_fail(sim, "element %" PRIu64 " of the ballast is wrong after %" PRIu64 " steps", i,
                     step);
}

static void describe(const struct sim *sim, struct state *state, struct model *model,
                     float *ballast)
{
    struct error error;
    struct entry entry = {ENTRY_TENSOR, .key = "model", .text = "",
                          .shape = &(uint64_t){sizeof *model / sizeof(float)}, .shape_count = 1};
    state_add(state, &entry, model, &error);
    entry.key = "ballast";
    entry.shape = (uint64_t *)&sim->shapes[BALLAST];
    state_add(state, &entry, ballast, &error);
}

static bool read_share(struct sim *sim, struct share_id id, struct incoming *incoming)
{
    struct path folder =
        path_format("node/" CHECKPOINTS_FOLDER "/%s", save_folder_name(id.save).text);
    struct arena *arena = must(arena_new());
    struct pool pool = {0};
    struct span share = {0};
    struct manifest manifest;
    struct error error;
    EACH (node, sim, nodes)
        if (share.buffer == NULL &&
            manifest_read(&node->disk.disk, folder.text, &manifest, arena, &error) == READ_SOUND)
            share_read(&node->disk.disk, folder.text, &manifest, id.share, &pool, &share, &error);
    bool ok =
        share.buffer != NULL && incoming_add(incoming, share, id.share + 1 == id.shares, &error);
    span_drop(&share);
    pool_clear(&pool);
    arena_free(arena);
    return ok;
}

void trainer_check_published(struct sim *sim, const struct checkpoint *checkpoint)
{
    struct incoming incoming = {0};
    struct state state = {0};
    struct model model;
    struct error error;
    float *ballast = must_alloc(sim->shapes[BALLAST], sizeof *ballast);
    describe(sim, &state, &model, ballast);
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        if (!read_share(sim, (struct share_id){checkpoint->id, share, checkpoint->files_count},
                        &incoming))
            sim_fail(sim, "share %u of a published checkpoint cannot be read", share);
    if (!state_load(&state, &incoming, &error))
        sim_fail(sim, "%s", error.text);
    check_model(sim, &model, ballast, checkpoint->id.state.step);
    incoming_clear(&incoming);
    state_clear(&state);
    free(ballast);
}

static void tell(struct sim *sim, struct sim_worker *worker, struct broker_event event)
{
    event.worker = worker->index;
    hosts_tell_broker(sim, worker->node, sim_local_delay(sim, &worker->life.last_out_ms), event);
}

void trainer_exit(struct sim *sim, struct sim_worker *worker, enum exit_kind exit)
{
    if (!worker->life.alive)
        return;
    worker->life.alive = false;
    loop_clear(&worker->loop);
    state_clear(&worker->state);
    free(worker->ballast);
    tell(sim, worker, (struct broker_event){.kind = ON_LINK_CLOSED});
    tell(sim, worker,
         (struct broker_event){ON_WORKER_EXITED, .exit = exit, .how = "died", .last_words = ""});
}

static void compute(const struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    struct gradient gradient =
        gradient_of(sim, &worker->model, loop->progress.state.step, loop->slot);
    float *ballast = must_alloc(sim->shapes[BALLAST], sizeof *ballast);
    for (uint64_t i = 0; i < sim->shapes[BALLAST]; i++)
        ballast[i] = (float)(i % 251);
    accumulator_weigh(&loop->accumulator, 1, gradient.weight);
    accumulator_add(&loop->accumulator, DENSE, gradient.sum.dense);
    accumulator_add(&loop->accumulator, BALLAST, ballast);
    accumulator_add_rows(&loop->accumulator, ROWS, 1, &gradient.row,
                         &gradient.sum.rows[gradient.row]);
    free(ballast);
}

static void apply(const struct sim *sim, struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    struct model mean;
    /* A user's optimizer also steps after a discarded step. */
    if (loop->totals.data.buffer == NULL) {
        worker->model.dense[0] = -1;
        return;
    }
    float *ballast = must_alloc(sim->shapes[BALLAST], sizeof *ballast);
    totals_read(&loop->layout, loop->totals, DENSE, mean.dense);
    totals_read(&loop->layout, loop->totals, ROWS, mean.rows);
    totals_read(&loop->layout, loop->totals, BALLAST, ballast);
    add_scaled(&worker->model, &mean, 1, 1);
    for (uint64_t i = 0; i < sim->shapes[BALLAST]; i++)
        worker->ballast[i] += ballast[i];
    free(ballast);
    check_model(sim, &worker->model, worker->ballast, loop->arriving.step);
}

static void on_end(struct sim *sim, struct sim_worker *worker)
{
    /* A final state is out of reach only while the node with one of its shares is down. */
    if (worker->loop.end->ending == END_COMPLETE) {
        if (sim->last_step == NEVER)
            sim->last_step = worker->loop.progress.state.step;
        check_model(sim, &worker->model, worker->ballast, sim->last_step);
    } else if (worker->loop.end->ending != END_WITHOUT_STATE) {
        sim_fail(sim, "a worker was told: %s", worker->loop.end->reason);
    }
    trainer_exit(sim, worker, EXIT_CLEAN);
}

/* False when the worker has to wait, or has ended. */
static bool take_turn(struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    enum loop_turn turn = loop->phase == PHASE_INNER ? loop_next_slot(loop) : loop_next_step(loop);
    if (turn == TURN_BROKEN || (turn == TURN_SAVE && !loop_save(loop, &worker->state)) ||
        (turn == TURN_LOAD && !state_load(&worker->state, &loop->incoming, &loop->error)))
        sim_fail(sim, "%s.%u: %s", worker->node->name, worker->index, loop->error.text);
    if (turn == TURN_LOAD)
        loop_loaded(loop);
    if (turn == TURN_STEP)
        check_model(sim, &worker->model, worker->ballast, loop->progress.state.step);
    if (turn == TURN_RESULT)
        apply(sim, worker);
    if (turn == TURN_SLOT) {
        compute(sim, worker);
        worker->computing = true;
        sim_after(sim, chance_in(&sim->chance, 5, 80),
                  (struct sim_event){
                      .kind = SIM_WORKER_COMPUTED, .life = &worker->life, .worker = worker});
    }
    for (struct action *action; (action = outbox_take(&loop->outbox)) != NULL; action_free(action))
        tell(sim, worker,
             (struct broker_event){ON_WORKER_MESSAGE, .message = sim_decode(sim, action)});
    if (turn == TURN_END)
        on_end(sim, worker);
    return turn != TURN_WAIT && turn != TURN_SLOT && turn != TURN_END;
}

static void start(struct sim *sim, struct sim_worker *worker)
{
    *worker = (struct sim_worker){.life = {.alive = true, .number = worker->life.number + 1},
                                  .node = worker->node,
                                  .index = worker->index,
                                  .ballast = must_alloc(sim->shapes[BALLAST], sizeof(float)),
                                  .computing = true};
    loop_init(&worker->loop, &sim->spec, false);
    describe(sim, &worker->state, &worker->model, worker->ballast);
    outbox_send(&worker->loop.outbox, TO_BROKER, 0,
                &(struct message){MSG_HELLO, .hello = {worker->life.number, LINK_JOB, sim->spec}});
    sim_after(
        sim, chance_in(&sim->chance, 1, 500),
        (struct sim_event){.kind = SIM_WORKER_COMPUTED, .life = &worker->life, .worker = worker});
}

void trainer_handle(struct sim *sim, struct sim_event *event)
{
    struct sim_worker *worker = event->worker;
    if (event->kind == SIM_WORKER_START)
        start(sim, worker);
    if (event->kind == SIM_WORKER_KILL)
        trainer_exit(sim, worker, EXIT_KILLED);
    if (event->kind == SIM_WORKER_COMPUTED)
        worker->computing = false;
    if (event->kind == SIM_WORKER_MESSAGE) {
        message_ref(event->message);
        DL_APPEND(worker->loop.inbox, event->message);
    }
    while (worker->life.alive && !worker->computing && take_turn(sim, worker))
        continue;
}

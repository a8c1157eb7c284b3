/* Async mode's toy model, and what must hold of it whatever the order of the commits.
 *
 * Each batch adds 1 to an element and to rows of its own, so a state shows which batches it holds,
 * and how often. */
#include <stdlib.h>
#include <string.h>

#include "broker/context.h"
#include "broker/ps/shard.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

enum { MARKS, TABLE, LOAD, FROZEN, SEGMENTS };
enum { OWN_ROWS = 3, SHARED_ROWS = 5, TABLE_ROWS = OWN_ROWS * SIM_STEPS + SHARED_ROWS };
enum { INIT_SOURCE = SIM_STEPS, FROZEN_SIZE = 203 };

struct marks {
    float marks[SIM_STEPS + 1]; /* The last says whose initial weights these are. */
    float table[TABLE_ROWS];
    uint8_t frozen[FROZEN_SIZE];
    int64_t updates;
    uint64_t known; /* The batches that had been confirmed when it pushed. */
    float load[];   /* Then their sums of squares. */
};

void servers_prepare(struct sim *sim)
{
    static const char *const names[] = {"marks", "table", "load", "frozen"};
    const uint64_t sizes[] = {SIM_STEPS + 1, TABLE_ROWS, sim->shapes[BALLAST], FROZEN_SIZE};
    for (size_t i = 0; i < SEGMENTS; i++) {
        sim->shapes[i] = sizes[i];
        sim->segments[i] = (struct segment){names[i], ROLE_GRADIENT, DTYPE_F32, &sim->shapes[i],
                                            1,        true,          i == LOAD};
    }
    sim->segments[TABLE].role = ROLE_SPARSE_GRADIENT;
    sim->segments[FROZEN].role = ROLE_CONSTANT;
    sim->segments[FROZEN].dtype = DTYPE_U8;
    sim->spec.segments_count = SEGMENTS;
    sim->spec.async = true;
}

static struct marks *describe(const struct sim *sim, struct state *state)
{
    struct marks *model = xcalloc(1, sizeof *model + 2 * sim->shapes[LOAD] * sizeof(float));
    void *arrays[] = {model->marks, model->table, model->load, model->frozen};
    struct error error;
    for (size_t i = 0; i <= SEGMENTS; i++) {
        const struct segment *like = &sim->segments[i == SEGMENTS ? LOAD : i];
        state_add(state,
                  &(struct entry){ENTRY_TENSOR, .key = i == SEGMENTS ? "squares" : like->name,
                                  .text = "", .dtype = like->dtype, .shape = like->shape,
                                  .shape_count = 1},
                  i == SEGMENTS ? model->load + sim->shapes[LOAD] : arrays[i], &error);
    }
    state_add(state, &(struct entry){ENTRY_INT, .key = "updates", .text = ""}, &model->updates,
              &error);
    return model;
}

void servers_equip(struct sim *sim, struct sim_worker *worker)
{
    struct parameters *parameters = &worker->loop.parameters;
    struct marks *model = worker->marks = describe(sim, &worker->state);
    uint8_t mark = (uint8_t)chance_in(&sim->chance, 1, 255);
    model->marks[INIT_SOURCE] = mark;
    memset(model->frozen, mark, FROZEN_SIZE);
    *parameters_at(parameters, MARKS) = (struct parameter){0, (uint8_t *)model->marks};
    *parameters_at(parameters, TABLE) = (struct parameter){0, (uint8_t *)model->table};
    *parameters_at(parameters, LOAD) = (struct parameter){
        1, (uint8_t *)model->load, {(uint8_t *)(model->load + sim->shapes[LOAD])}, &model->updates};
    *parameters_at(parameters, FROZEN) = (struct parameter){0, model->frozen};
    *parameters_group(parameters, 0) = (struct optimizer){METHOD_SGD, .maximize = true, .lr = 1};
    *parameters_group(parameters, 1) = (struct optimizer){METHOD_ADAGRAD, .lr = 1, .epsilon = 1};
}

static void list_rows(uint64_t batch, uint64_t rows[OWN_ROWS + 1])
{
    for (uint64_t i = 0; i < OWN_ROWS; i++)
        rows[i] = SHARED_ROWS + i * SIM_STEPS + batch;
    rows[OWN_ROWS] = batch % SHARED_ROWS;
}

void servers_compute(const struct sim *sim, struct sim_worker *worker)
{
    static const float ones[OWN_ROWS + 1] = {1, 1, 1, 1};
    struct accumulator *accumulator = &worker->loop.accumulator;
    float marks[SIM_STEPS + 1] = {0};
    uint64_t rows[OWN_ROWS + 1];
    marks[loop_step(&worker->loop)] = 1;
    list_rows(loop_step(&worker->loop), rows);
    accumulator_weigh(accumulator, 1, 1);
    accumulator_add(accumulator, MARKS, marks);
    accumulator_add(accumulator, LOAD, sim->ballast_gradient);
    accumulator_add_rows(accumulator, TABLE, OWN_ROWS + 1, rows, ones);
}

void servers_push(struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    struct contribution *gradients = loop_close_gradients(loop);
    worker->marks->known = sim->confirmed;
    sim->unrefused[loop_step(loop)]++;
    loop_async_push(loop, gradients);
    contribution_free(gradients);
}

/* Its shards may be of different states, but each has the batches of `least`, and none twice. */
static void check_weights(const struct sim *sim, const struct marks *model, uint64_t least)
{
    float shared[SHARED_ROWS] = {0};
    for (uint64_t batch = 0; batch < SIM_STEPS; batch++) {
        uint64_t rows[OWN_ROWS + 1];
        float wanted = (float)(least >> batch & 1);
        list_rows(batch, rows);
        shared[rows[OWN_ROWS]] += wanted;
        for (size_t i = 0; i <= OWN_ROWS; i++) {
            float times = i == OWN_ROWS ? model->marks[batch] : model->table[rows[i]];
            if (times != wanted && times != 1)
                sim_fail(sim, "a worker's weights hold batch %" PRIu64 " %g times", batch, times);
        }
    }
    for (size_t row = 0; row < SHARED_ROWS; row++)
        if (model->table[row] < shared[row])
            sim_fail(sim, "a worker has missed a change of row %zu", row);
    for (size_t i = 0; i < FROZEN_SIZE; i++)
        if ((float)model->frozen[i] != model->marks[INIT_SOURCE])
            sim_fail(sim, "a worker's constants are not the job's");
}

void servers_on_lease(const struct sim *sim, const struct sim_worker *worker)
{
    check_weights(sim, worker->marks, 0);
}

void servers_on_verdict(struct sim *sim, const struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    uint64_t own = (uint64_t)1 << loop_step(loop);
    if (!loop->counted) {
        /* The job's end overtakes the news of its last commits. */
        sim->unrefused[loop_step(loop)] -=
            loop->inbox == NULL || (loop->inbox->type != MSG_LOAD && loop->inbox->type != MSG_END);
        return;
    }
    if ((sim->confirmed & own) != 0 && !sim->may_lose)
        sim_fail(sim, "batch %" PRIu64 " was confirmed twice", loop_step(loop));
    if (loop->async.staleness > sim->options.staleness)
        sim_fail(sim, "a gradient with a staleness of %" PRIu64 " was applied",
                 loop->async.staleness);
    check_weights(sim, worker->marks, sim->may_lose ? 0 : own | worker->marks->known);
    sim->confirmed |= own;
    sim->furthest = (uint64_t)__builtin_popcountll(sim->confirmed);
}

static uint64_t check_state(const struct sim *sim, const struct marks *model,
                            const struct pending_batches *pending_batches, uint64_t step)
{
    struct marks wanted = {0};
    uint64_t batches = 0;
    for (uint64_t batch = 0; batch < SIM_STEPS; batch++) {
        uint64_t rows[OWN_ROWS + 1];
        if (pending_batches_include(pending_batches, batch))
            continue;
        batches |= (uint64_t)1 << batch;
        wanted.marks[batch] = 1;
        list_rows(batch, rows);
        for (size_t i = 0; i <= OWN_ROWS; i++)
            wanted.table[rows[i]]++;
    }
    uint32_t wrong = model->updates != (int64_t)step;
    for (size_t i = 0; i < SIM_STEPS; i++)
        wrong += model->marks[i] != wanted.marks[i];
    for (size_t i = 0; i < TABLE_ROWS; i++)
        wrong += model->table[i] != wanted.table[i];
    for (uint64_t i = 0; i < sim->shapes[LOAD]; i++) {
        float gradient = sim->ballast_gradient[i];
        wrong += model->load[sim->shapes[LOAD] + i] != (float)step * gradient * gradient ||
                 model->load[i] != model->load[i % BALLAST_PERIOD];
    }
    if (wrong > 0)
        sim_fail(sim, "%u elements are wrong in the state after %" PRIu64 " commits", wrong, step);
    check_weights(sim, model, batches);
    return batches;
}

void servers_on_end(const struct sim *sim, const struct sim_worker *worker)
{
    const struct loop *loop = &worker->loop;
    uint64_t batches = check_state(sim, worker->marks, &loop->pending_batches, sim->last_step);
    if ((sim->confirmed & ~batches) != 0 && !sim->may_lose)
        sim_fail(sim, "the final state lacks a batch that was confirmed");
    for (uint64_t batch = 0; batch < SIM_STEPS && !sim->may_lose && !sim->refounded; batch++)
        if ((batches >> batch & 1) != 0 && sim->unrefused[batch] == 0)
            sim_fail(sim, "batch %" PRIu64 " counts, but its worker was told otherwise", batch);
}

void servers_check_checkpoint(const struct sim *sim, struct incoming *incoming, uint64_t step)
{
    struct state state = {0};
    struct pending_batches pending_batches;
    struct error error;
    struct marks *model = describe(sim, &state);
    if (!pending_batches_take_out(incoming_tree(incoming), step, &pending_batches, &error))
        sim_fail(sim, "%s", error.text);
    stream_take_out(sim, incoming);
    if (!state_load(&state, incoming, &error))
        sim_fail(sim, "%s", error.text);
    check_state(sim, model, &pending_batches, step);
    state_clear(&state);
    free(pending_batches.batches);
    free(model);
}

void servers_check_plan(struct sim *sim, const struct plan *plan)
{
    uint64_t backed_up = 0;
    uint32_t connected = 0;
    sim->refounded |= plan_initializes_servers(plan) && plan->base.step > 0;
    EACH (node, plan, nodes) {
        backed_up |= stripes_in(node->shard.backup);
        connected += !node->excluded;
    }
    if (plan_has_servers(plan) && connected > 1 && backed_up != ALL_STRIPES && !sim->has_drained)
        sim_fail(sim, "plan %u leaves a shard without a backup", plan->number);
}

/* Looks into the brokers, to know whether the job has any excuse for losing a commit. */
void servers_on_node_end(struct sim *sim, const struct sim_node *ending)
{
    const struct record *record = ledger_record(sim);
    const struct lineage *lineage = &record->lineage;
    /* A plan may rest on a commit of which no worker has heard. */
    uint64_t head = max_u64(
        sim->furthest,
        lineage->starts_count == 0 ? 0 : lineage->starts[lineage->starts_count - 1].step - 1);
    uint64_t stripes = 0;
    uint32_t init_plan = 0;
    EACH (node, sim, nodes) {
        if (!node->life.alive || shard_held(&node->broker->ps.server.shard) == 0)
            continue;
        init_plan = (uint32_t)max_u64(init_plan, node->broker->ps.server.commit_log.init_plan);
    }
    EACH (node, sim, nodes)
        if (node->life.alive && node->broker->plan->servers_plan.commit_log.init_plan >= init_plan)
            head = max_u64(head, node->broker->head);
    head = sim->head = max_u64(sim->head, head);
    EACH (node, sim, nodes) {
        const struct server *server = node->life.alive ? &node->broker->ps.server : NULL;
        if (server != NULL && node != ending && server->commit_log.init_plan == init_plan &&
            server->commit_log.state.step >= head &&
            lineage_contains(&record->lineage, server->commit_log.state))
            stripes |= shard_held(&server->shard);
    }
    sim->may_lose |= stripes != ALL_STRIPES && sim->severity >= LETHAL &&
                     (sim->severity == CORRUPTING || ledger_newest_step(record) < head);
}

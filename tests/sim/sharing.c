/* What the simulated program shares besides gradients: maps, objects and gathered bytes.
 *
 * With names, a step's maps are those of an evaluation. The leader first has one of its own. Then
 * each call of a shared map puts an object, every worker gets them all, and the leader reports. */
#include <stdlib.h>
#include <string.h>

#include "broker/context.h"
#include "common/tensor/sampler.h"
#include "common/tensor/sparse_rows.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

enum { MAP_CALLS = 5 };

/* A call gives another value each time, and still all workers must see the same. */
struct value {
    uint64_t index, stage, random;
    struct object_id object;
};

static void open_map(struct sim_worker *worker, enum sharing_stage stage)
{
    worker->sharing_stage = stage;
    loop_open_map(&worker->loop, (struct map_order){stage == REPORTING ? 1 : MAP_CALLS, stage,
                                                    .on_leader = stage == REPORTING});
}

void sharing_begin(struct sim *sim, struct sim_worker *worker)
{
    if (!sim->names_maps || sim->spec.async || loop_step_is_discarded(&worker->loop))
        open_map(worker, PLAIN_MAP);
    else
        open_map(worker, loop_is_leader(&worker->loop) ? LEADERS_OWN_MAP : PUTTING);
}

/* Now and then it has several fragments. The caller frees it. */
static struct bytes make_object(const struct sim *sim, const struct loop *loop, uint64_t index)
{
    uint64_t step = loop_step(loop);
    /* The slowest links need a minute for a large one, so they get few. */
    bool is_large = sim->window != 0 && index == 0 && (sim->bytes_per_second == 0 || step < 5);
    size_t size = 1 + index + (is_large ? 3 * sim->window : step);
    struct bytes object = {xcalloc(size, 1), size};
    for (size_t i = 0; i < size; i++)
        object.data[i] = (uint8_t)((i + 7 * index + step) % BALLAST_PERIOD);
    return object;
}

static void end_call(struct sim *sim, struct sim_worker *worker, struct object_id object)
{
    struct value value = {worker->loop.map.index, worker->sharing_stage, chance_next(&sim->chance),
                          object};
    bytes_append(&worker->loop.map.value, &value, sizeof value);
    trainer_be_busy(sim, worker, chance_in(&sim->chance, 1, 60));
}

static void begin_call(struct sim *sim, struct sim_worker *worker)
{
    struct loop *loop = &worker->loop;
    if (worker->sharing_stage == REPORTING) {
        const struct broker *broker = worker->node->broker;
        const struct plan_worker *planned =
            broker == NULL ? NULL : broker_planned(broker, &broker->workers[worker->index]);
        sim_trace(sim, "%s.%u reports", worker->node->name, worker->index);
        sim->reports++;
        sim->reports_by_others += planned == NULL || !planned->leader;
    }
    if (worker->sharing_stage != PUTTING) {
        end_call(sim, worker, (struct object_id){0});
        return;
    }
    struct bytes object = make_object(sim, loop, loop->map.index);
    if (!loop_put_object(loop, loop_step(loop), object.data, object.size))
        end_call(sim, worker, (struct object_id){0});
    free(object.data);
}

static struct value value_of(const struct loop_map *map, uint32_t index)
{
    struct value value = {NEVER};
    if (map->done.values[index].bytes_count == sizeof value)
        memcpy(&value, map->done.values[index].bytes, sizeof value);
    return value;
}

static void check_map(struct sim *sim, const struct sim_worker *worker)
{
    const struct loop_map *map = &worker->loop.map;
    uint64_t digest = 0;
    for (uint32_t i = 0; i < map->calls; i++) {
        struct value value = value_of(map, i);
        if (value.index != i || value.stage != worker->sharing_stage)
            sim_fail(sim, "call %u of a map has another's value", i);
        digest = XXH3_64bits_withSeed(&value, sizeof value, digest);
    }
    if (map->alone)
        return;
    EACH (seen, sim, seen_maps) {
        if (map_keys_compare(seen->key, map->key) != 0)
            continue;
        if (seen->digest != digest)
            sim_fail(sim, "workers got different values from the map of step %" PRIu64,
                     map->key.state.step);
        return;
    }
    *APPEND(sim, seen_maps) = (struct seen_map){map->key, digest};
}

static void get_next(struct sim_worker *worker)
{
    worker->sharing_stage = GETTING;
    if (worker->objects_read < MAP_CALLS)
        loop_get_object(&worker->loop, value_of(&worker->loop.map, worker->objects_read).object);
    else
        open_map(worker, REPORTING);
}

static void check_object(struct sim *sim, struct sim_worker *worker)
{
    struct span got = worker->loop.objects.answer->data;
    struct bytes right = make_object(sim, &worker->loop, worker->objects_read++);
    bool is_wrong = got.buffer != NULL && (got.size != right.size ||
                                           memcmp(span_bytes(got), right.data, right.size) != 0);
    free(right.data);
    if (is_wrong)
        sim_fail(sim, "a worker got another object than it asked for");
    ++*(got.buffer == NULL ? &sim->objects_missed : &sim->objects_got);
}

void sharing_act(struct sim *sim, struct sim_worker *worker, enum loop_action action)
{
    enum sharing_stage stage = worker->sharing_stage;
    if (action == LOOP_CALL)
        begin_call(sim, worker);
    if (action == LOOP_OBJECT && stage == PUTTING)
        end_call(sim, worker, worker->loop.objects.answer->object.id);
    if (action == LOOP_OBJECT && stage == GETTING) {
        check_object(sim, worker);
        get_next(worker);
    }
    if (action != LOOP_MAPPED)
        return;
    check_map(sim, worker);
    worker->objects_read = 0;
    if (stage == LEADERS_OWN_MAP)
        open_map(worker, PUTTING);
    if (stage == PUTTING)
        get_next(worker);
}

bool sharing_gathers(const struct sim *sim)
{
    return sim->seed % 3 == 1 && !sim->spec.async && !sim->spec.stream && !sim->stream.is_used;
}

/* A pass adds the number of each slot whose samples it has, and then the step's. */
void sharing_add_bytes(const struct sim *sim, struct loop *loop, struct range slots)
{
    uint8_t bytes[SIM_SLOTS + 1];
    size_t size = 0;
    for (uint32_t slot = slots.begin; slot < slots.end; slot++)
        bytes[size++] = (uint8_t)slot;
    bytes[size++] = (uint8_t)loop_step(loop);
    if (sharing_gathers(sim))
        accumulator_add_bytes(&loop->accumulator, BYTES, bytes, size);
}

void sharing_check_bytes(struct sim *sim, const struct loop *loop)
{
    uint32_t next = 0;
    if (!sharing_gathers(sim) || sim->spec.local_steps > 0)
        return;
    for (struct row_reader reader = rows_read(loop->totals.rows); rows_next(&reader);)
        for (size_t i = 0; reader.row.segment == BYTES && i < reader.row.size; i++)
            if (reader.values[i] != (i + 1 == reader.row.size ? loop_step(loop) : next++))
                sim_fail(sim, "a step has gathered a pass twice, or one of another step");
    if (sampler_count(&sim->spec, loop_step(loop), next) != 0)
        sim_fail(sim, "a step has not gathered the bytes of slot %u", next);
}

/* The coordinator's database, and what must hold of the checkpoints that it publishes. */
#include <stdlib.h>
#include <utlist.h>

#include "checkpoint/format.h"
#include "common/folder.h"
#include "common/must.h"
#include "tests/sim/sim.h"

static bool is_rotten(const struct sim *sim, struct save_id id)
{
    EACH (rotten, sim, rotten)
        if (saves_equal(*rotten, id))
            return true;
    return false;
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

static void check_restores(struct sim *sim, const struct checkpoint *checkpoint)
{
    struct incoming incoming = {0};
    struct state state = {0};
    struct model model;
    struct error error;
    float *ballast = must_alloc(sim->shapes[BALLAST], sizeof *ballast);
    model_describe(sim, &state, &model, ballast);
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        if (!read_share(sim, (struct share_id){checkpoint->id, share, checkpoint->files_count},
                        &incoming))
            sim_fail(sim, "share %u of a published checkpoint cannot be read", share);
    if (!state_load(&state, &incoming, &error))
        sim_fail(sim, "%s", error.text);
    reference_check(sim, &model, ballast, checkpoint->id.state.step);
    incoming_clear(&incoming);
    state_clear(&state);
    free(ballast);
}

static const struct record *stored(const struct sim *sim)
{
    static const struct record none;
    return sim->record == NULL ? &none : &sim->record->record;
}

void ledger_check_checkpoints(struct sim *sim)
{
    EACH (checkpoint, stored(sim), checkpoints)
        if (!is_rotten(sim, checkpoint->id))
            check_restores(sim, checkpoint);
}

static bool has(const struct record *record, struct save_id id)
{
    EACH (checkpoint, record, checkpoints)
        if (saves_equal(checkpoint->id, id))
            return true;
    return false;
}

/* 0 if there is none. */
static uint64_t newest_step(const struct record *record)
{
    return record->checkpoints_count == 0
               ? 0
               : record->checkpoints[record->checkpoints_count - 1].id.state.step;
}

/* Only the last result may go with a node that is left out: the others never had it. */
static void check_base(const struct sim *sim, const struct lineage *lineage)
{
    uint64_t base =
        lineage->starts_count == 0 ? 0 : lineage->starts[lineage->starts_count - 1].step - 1;
    if (sim->severity < LETHAL && base + 1 < sim->furthest &&
        lineage_at(lineage, NEVER).plan != lineage_at(&stored(sim)->lineage, NEVER).plan)
        sim_fail(sim, "nothing was killed, yet the job went back from step %" PRIu64 " to %" PRIu64,
                 sim->furthest, base);
}

static void check_record(struct sim *sim, const struct record *record)
{
    check_base(sim, &record->lineage);
    EACH (checkpoint, record, checkpoints) {
        struct state_name state = checkpoint->id.state;
        uint32_t plan = lineage_at(&record->lineage, state.step).plan;
        if (plan != 0 && plan != state.plan)
            sim_fail(sim, "the published checkpoint of step %" PRIu64 " does not stand",
                     state.step);
        if (!has(stored(sim), checkpoint->id))
            check_restores(sim, checkpoint);
    }
    EACH (old, stored(sim), checkpoints)
        if (old->id.state.step > newest_step(record) && !is_rotten(sim, old->id))
            sim_fail(sim, "the sound checkpoint of step %" PRIu64 " was given up",
                     old->id.state.step);
}

void ledger_store(struct sim *sim, struct message *message)
{
    message_ref(message);
    if (message->type == MSG_MAPPED) {
        DL_APPEND(sim->maps, message);
        return;
    }
    check_record(sim, &message->record);
    message_unref(sim->record);
    sim->record = message;
    while (sim->maps != NULL && sim->maps->mapped.id < message->record.first_map) {
        struct message *oldest = sim->maps;
        DL_DELETE(sim->maps, oldest);
        message_unref(oldest);
    }
    sim_after(sim, chance_in(&sim->chance, 0, 2),
              (struct sim_event){
                  .kind = SIM_COORD_EVENT, .life = &sim->coord_life, .coord.kind = COORD_STORED});
}

void ledger_check_end(const struct sim *sim)
{
    uint64_t wanted = sim->may_stop ? sim->last_step : SIM_STEPS;
    if (sim->poison.in_slot && !sim->failed && !sim->may_stop)
        sim_fail(sim, "the job got past a slot that always crashes");
    if (sim->failed)
        wanted = sim->poison.in_slot && !sim->may_fail && !sim->save_was_hindered ? sim->poison.step
                                                                                  : NEVER;
    /* A stop can find the job without any state. */
    if (wanted != NEVER && newest_step(stored(sim)) != wanted)
        sim_fail(sim, "the job ended without its checkpoint of step %" PRIu64, wanted);
}

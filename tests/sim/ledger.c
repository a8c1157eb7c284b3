/* The coordinator's database, and what must hold of the checkpoints that it commits. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "checkpoint/format/format.h"
#include "common/os/folder.h"
#include "common/util/xalloc.h"
#include "tests/sim/sim.h"

bool ledger_is_rotten(const struct sim *sim, struct save_id id)
{
    EACH (rotten, sim, rotten)
        if (saves_equal(*rotten, id))
            return true;
    return false;
}

/* Gives no buffer unless the disk has an intact copy. */
static struct span read_copy(struct memory_disk *disk, struct share_id id, struct pool *pool)
{
    struct path folder = save_path("store", id.save);
    struct path file = path_format("%s/" MANIFEST_FILE, folder.text);
    struct span share = {0};
    struct manifest manifest;
    struct error error;
    uint64_t size;
    if (!disk->disk.size(&disk->disk, file.text, &size, &error) || size == NEVER)
        return share;
    struct arena *arena = or_abort(arena_new());
    if (manifest_read(&disk->disk, folder.text, &manifest, arena, &error) == COPY_DURABLE)
        share_read(&disk->disk, folder.text,
                   &(struct stored_copy){id, manifest_file(&manifest.shares[id.share])},
                   (struct snapshot){manifest.state, .flat_size = manifest.flat_size}, pool, &share,
                   &error);
    arena_free(arena);
    return share;
}

struct memory_disk *ledger_whole_copy(struct sim *sim)
{
    return sim->has_shared_dir ? &sim->shared_dir : &sim->archive.disk;
}

static bool read_share(struct sim *sim, struct share_id id, struct incoming *incoming)
{
    struct pool pool = {0};
    struct error error;
    struct span share = read_copy(ledger_whole_copy(sim), id, &pool);
    EACH (node, sim, nodes)
        if (share.buffer == NULL)
            share = read_copy(&node->disk, id, &pool);
    bool ok =
        share.buffer != NULL && incoming_add(incoming, share, id.share + 1 == id.shares, &error);
    span_drop(&share);
    pool_clear(&pool);
    return ok;
}

static bool has_copy(struct memory_disk *disk, struct share_id id)
{
    struct pool pool = {0};
    struct span share = read_copy(disk, id, &pool);
    bool found = share.buffer != NULL;
    span_drop(&share);
    pool_clear(&pool);
    return found;
}

static bool is_recorded(const struct checkpoint *checkpoint, const char *name, uint32_t share)
{
    EACH (placement, checkpoint, placements)
        if (strcmp(placement->name, name) == 0)
            return (placement->shares >> share & 1) != 0;
    return false;
}

uint32_t ledger_copies(struct sim *sim, const struct checkpoint *checkpoint,
                       const struct sim_node *without, bool with_shared_dir)
{
    uint32_t fewest = UINT32_MAX;
    for (struct share_id id = {checkpoint->id, 0, checkpoint->files_count}; id.share < id.shares;
         id.share++) {
        uint32_t count =
            with_shared_dir &&
            is_recorded(checkpoint, sim->has_shared_dir ? SHARED_DIR_NAME : ARCHIVE_NAME,
                        id.share) &&
            has_copy(ledger_whole_copy(sim), id);
        EACH (node, sim, nodes)
            count += node != without && is_recorded(checkpoint, node->name, id.share) &&
                     has_copy(&node->disk, id);
        fewest = min_u64(fewest, count);
    }
    return fewest;
}

static void check_restores(struct sim *sim, const struct checkpoint *checkpoint)
{
    struct incoming incoming = {0};
    struct state state = {0};
    struct model model;
    struct error error;
    float *ballast = ballast_new(sim);
    model_describe(sim, &state, &model, ballast);
    for (uint32_t share = 0; share < checkpoint->files_count; share++)
        if (!read_share(sim, (struct share_id){checkpoint->id, share, checkpoint->files_count},
                        &incoming))
            sim_fail(sim, "share %u of a committed checkpoint cannot be read", share);
    if (!sim->spec.async && sim->spec.local_steps == 0)
        stream_take_out(sim, &incoming);
    if (sim->spec.async)
        servers_check_checkpoint(sim, &incoming, checkpoint->id.state.step);
    else if (sim->spec.local_steps > 0)
        rounds_check_checkpoint(sim, &incoming, checkpoint->id.state);
    else if (!state_load(&state, &incoming, &error))
        sim_fail(sim, "%s", error.text);
    else if (isnan(ballast[0]))
        sim_fail(sim, "the committed checkpoint of step %" PRIu64 " is not finite",
                 checkpoint->id.state.step);
    else if (reference_is_trusted(sim, true))
        reference_check(sim, &model, ballast, checkpoint->id.state.step);
    incoming_clear(&incoming);
    state_clear(&state);
    free(ballast);
}

const struct record *ledger_record(const struct sim *sim)
{
    static const struct record none;
    return sim->record == NULL ? &none : &sim->record->record;
}

/* In a place, one that has not been published there may go with the nodes' disks. */
static bool may_be_lost(const struct sim *sim, const struct checkpoint *checkpoint)
{
    return ledger_is_rotten(sim, checkpoint->id) ||
           (sim->has_wiped_disk &&
            (!checkpoint_is_on_shared_dir(checkpoint) || sim->blemished_count > 0));
}

static void check_published(struct sim *sim, const struct checkpoint *checkpoint)
{
    for (struct share_id id = {checkpoint->id, 0, checkpoint->files_count}; id.share < id.shares;
         id.share++)
        if (!has_copy(&sim->shared_dir, id))
            sim_fail(sim, "the published checkpoint of step %" PRIu64 " is lost",
                     id.save.state.step);
}

void ledger_check_checkpoints(struct sim *sim)
{
    EACH (checkpoint, ledger_record(sim), checkpoints) {
        if (!may_be_lost(sim, checkpoint))
            check_restores(sim, checkpoint);
        if (sim->has_place && sim->blemished_count == 0 && checkpoint_is_on_shared_dir(checkpoint))
            check_published(sim, checkpoint);
    }
}

static uint64_t newest_published_step(const struct record *record)
{
    uint64_t step = 0;
    EACH (checkpoint, record, checkpoints)
        step = checkpoint_is_on_shared_dir(checkpoint) ? checkpoint->id.state.step : step;
    return step;
}

static bool has(const struct record *record, struct save_id id)
{
    EACH (checkpoint, record, checkpoints)
        if (saves_equal(checkpoint->id, id))
            return true;
    return false;
}

uint64_t ledger_newest_step(const struct record *record)
{
    return record->checkpoints_count == 0
               ? 0
               : record->checkpoints[record->checkpoints_count - 1].id.state.step;
}

/* Only the last result may go with a node that is left out: the others never had it. */
static void check_base(const struct sim *sim, const struct record *record)
{
    const struct lineage *lineage = &record->lineage;
    uint64_t base =
        lineage->starts_count == 0 ? 0 : lineage->starts[lineage->starts_count - 1].step - 1;
    if (sim->severity < LETHAL &&
        base + max_u64(1, 2 * (uint64_t)sim->spec.local_steps) < sim->furthest &&
        !sim_may_go_back(sim) && !sim_may_leave_unsaved(sim) &&
        lineage_at(lineage, NEVER).plan != lineage_at(&ledger_record(sim)->lineage, NEVER).plan &&
        !(sim->forgot && lineage_at(lineage, NEVER).plan <= sim->highest_plan))
        sim_fail(sim, "nothing was killed, yet the job went back from step %" PRIu64 " to %" PRIu64,
                 sim->furthest, base);
}

static void check_record(struct sim *sim, const struct record *record)
{
    check_base(sim, record);
    if (sim->has_place && sim->blemished_count == 0 && sim->damages == 0 &&
        newest_published_step(record) < newest_published_step(ledger_record(sim)))
        sim_fail(sim, "the record has let go of the published checkpoint of step %" PRIu64,
                 newest_published_step(ledger_record(sim)));
    sim->highest_plan = max_u64(sim->highest_plan, lineage_at(&record->lineage, NEVER).plan);
    EACH (checkpoint, record, checkpoints) {
        struct state_version state = checkpoint->id.state;
        uint32_t plan = lineage_at(&record->lineage, state.step).plan;
        if (plan != 0 && plan != state.plan)
            sim_fail(sim, "the committed checkpoint of step %" PRIu64 " does not stand",
                     state.step);
        if (!has(ledger_record(sim), checkpoint->id) && !may_be_lost(sim, checkpoint))
            check_restores(sim, checkpoint);
    }
    EACH (old, ledger_record(sim), checkpoints)
        if (old->id.state.step > ledger_newest_step(record) && !may_be_lost(sim, old) &&
            !(sim->damages > 0 && is_exit_save(old->id)))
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
}

void ledger_check_announcement(struct sim *sim, const struct message *message)
{
    struct seen_plan announced = {message->envelope.plan, message->envelope.term};
    if (announced.number == 0)
        return;
    if (announced.number > ledger_record(sim)->plan)
        sim_fail(sim, "plan %u is announced, and the place does not know of it", announced.number);
    EACH (seen, sim, seen_plans) {
        if (seen->number == announced.number && seen->term != announced.term)
            sim_fail(sim, "two coordinators have made a plan %u", announced.number);
        if (seen->number == announced.number)
            return;
    }
    *APPEND(sim, seen_plans) = announced;
}

/* A job that has finished, with nothing wrong with its nodes, leaves every copy intact. */
static void check_copies(struct sim *sim)
{
    uint32_t present = 0;
    EACH (node, sim, nodes)
        present += node->finished;
    /* In a place, a machine may come only as the job ends. */
    if (sim->has_place && sim->options.min_nodes < sim->nodes_count)
        return;
    if (sim->nodes_were_troubled || sim->failed || present < sim->nodes_count ||
        ledger_newest_step(ledger_record(sim)) != sim->length)
        return;
    EACH (checkpoint, ledger_record(sim), checkpoints)
        if (!ledger_is_rotten(sim, checkpoint->id) &&
            ledger_copies(sim, checkpoint, NULL, true) <
                min_u64(2, present) + (sim->has_shared_dir || sim->options.archive))
            sim_fail(sim, "the checkpoint of step %" PRIu64 " lacks copies",
                     checkpoint->id.state.step);
}

static void check_success(struct sim *sim)
{
    const struct record *record = ledger_record(sim);
    if (sim->failed || record->checkpoints_count == 0)
        return;
    const struct checkpoint *newest = &record->checkpoints[record->checkpoints_count - 1];
    for (struct share_id id = {newest->id, 0, newest->files_count}; id.share < id.shares;
         id.share++)
        if (sim->coord_has_exited && sim->has_shared_dir && sim->blemished_count == 0 &&
            sim->coord_trained && !has_copy(&sim->shared_dir, id))
            sim_fail(sim, "the job succeeded without its last checkpoint on the shared dir");
}

void ledger_check_end(struct sim *sim)
{
    check_copies(sim);
    check_success(sim);
    /* With local steps, the only node that has done that step may have been lost. */
    if (sim->blow_up_at != 0 && sim->spec.local_steps == 0 && !sim->failed && !sim->may_stop &&
        sim->finished_at >= sim->blow_up_at)
        sim_fail(sim, "the job succeeded with weights that are not finite");
    uint64_t length = sim->spec.stream ? sim->finished_at : sim->length;
    uint64_t wanted = sim->may_stop ? sim->last_step : length;
    if (sim->poison.in_slot && !sim->failed && !sim->may_stop)
        sim_fail(sim, "the job got past a slot that always crashes");
    if (sim->failed && sim->spec.async && !sim->may_fail && !sim->save_was_hindered &&
        !sim->may_lose && ledger_newest_step(ledger_record(sim)) < sim->furthest)
        sim_fail(sim, "the job failed without saving its %" PRIu64 " commits", sim->furthest);
    if (sim->failed && (sim->spec.async || sim->spec.local_steps > 0))
        wanted = NEVER;
    else if (sim->failed)
        wanted = sim->poison.in_slot && !sim->may_fail && !sim->save_was_hindered ? sim->poison.step
                                                                                  : NEVER;
    /* A stop can find the job without any state, or before it has imported its checkpoints. */
    if (wanted != NEVER && (!sim->wiped || !sim->may_stop) &&
        (sim->record == NULL ? sim->step_of_lost_database
                             : ledger_newest_step(ledger_record(sim))) != wanted)
        sim_fail(sim, "the job ended without its checkpoint of step %" PRIu64, wanted);
}

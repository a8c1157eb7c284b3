#include "coord/checkpoint/commit.h"

#include "common/util/assert.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/manifests.h"
#include "coord/checkpoint/placements.h"
#include "coord/checkpoint/schedule.h"
#include "coord/integrity/drift.h"
#include "coord/integrity/rollback.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/record.h"

static void raise_step(uint64_t *highest, uint64_t step)
{
    *highest = *highest == NEVER ? step : max_u64(*highest, step);
}

void commit_note_pending(struct coord *coord, uint64_t step)
{
    raise_step(&coord->replication.saving, step);
}

void commit_checkpoint(struct coord *coord, const struct checkpoint *checkpoint,
                       const char *shortfall)
{
    uint64_t step = checkpoint->id.state.step;
    const struct checkpoint *last = checkpoints_newest(coord);
    ASSERT(lineage_contains(&coord->job.record.lineage, checkpoint->id.state));
    ASSERT(last == NULL || (last->id.state.step <= step && !saves_equal(last->id, checkpoint->id)));
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    bool again = newest != NULL && newest->id.state.step == step;
    placements_update(coord, checkpoints_append(coord, checkpoint));
    checkpoints_trim(coord);
    record_revise(coord);
    schedule_on_commit(coord);
    rollback_on_commit(coord);
    if (!again)
        events_emit(coord, EVENT_CHECKPOINT, NULL, NULL, "saved a checkpoint at step %" PRIu64 "%s",
                    step, shortfall);
}

static bool is_candidate(const struct coord *coord, const struct stored_copy *stored_copy)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    struct save_id id = stored_copy->id.save;
    return id.run_id == coord->job.record.run_id && stored_copy_is_usable(stored_copy) &&
           lineage_contains(&coord->job.record.lineage, id.state) &&
           (newest == NULL ||
            (save_is_older(newest->id, id) && newest->id.state.step <= id.state.step));
}

static bool is_exit_save_candidate(const struct coord *coord, const struct copy *copy)
{
    struct save_id id = copy->stored_copy.id.save;
    return is_exit_save(id) && copy->stored_copy.id.shares == 1 &&
           copy->stored_copy.condition <= COPY_WRITTEN && copy_index_node(coord, copy) != NULL &&
           lineage_contains(&coord->job.record.lineage, id.state) &&
           !drift_doubts(coord, id.state.step) && !save_is_corrupt(id, coord->job.record.corrupt) &&
           id.state.step > checkpoints_saved_step(coord);
}

/* A second save of one step takes the first one's place in the record. */
static bool would_unpublish(const struct coord *coord, const struct target *target)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    return context_has_place(coord) && target->lacks_shared_dir && newest != NULL &&
           newest->id.state.step == target->checkpoint->id.state.step &&
           checkpoint_is_on_shared_dir(newest);
}

/* Saves are committed in order, since one that has been overtaken never would be. */
static void advance_candidate(const struct pass *pass, const struct copy *first)
{
    struct coord *coord = pass->coord;
    struct replication *replication = &coord->replication;
    struct share_file files[MAX_SHARES] = {0};
    struct checkpoint checkpoint = {first->stored_copy.id.save, files,
                                    first->stored_copy.id.shares};
    struct target target = {&checkpoint};
    replication_learn_files(coord, &target);
    if (target.absent > 0 || !drift_approves(coord, checkpoint.id))
        return;
    if (replication_order(pass, &target) ||
        (target.lacks_manifest == 0 && replication->saving != NEVER))
        raise_step(&replication->saving, checkpoint.id.state.step);
    else if (target.lacks_manifest > 0)
        raise_step(&replication->stuck, checkpoint.id.state.step);
    else if (!would_unpublish(coord, &target))
        commit_checkpoint(coord, &checkpoint,
                          target.lacks_shared_dir ? ", but not in the " SHARED_DIR_NAME
                          : target.lacks_second ? ", with only one copy of some shares on the nodes"
                          : target.lacks_archive ? ", but not on the coordinator's machine"
                                                 : "");
}

/* The node that made an exit save writes its manifest unasked, and import.c then commits it. If
 * that node's disk fails, others take a copy, and must be told to write the manifest. */
static void advance_exit_save(const struct pass *pass, const struct copy *copy)
{
    struct coord *coord = pass->coord;
    struct share_id id = copy->stored_copy.id;
    struct share_file file = {0};
    struct checkpoint checkpoint = {id.save, &file, 1};
    struct target target = {&checkpoint};
    replication_learn_files(coord, &target);
    if (replication_storage_works(coord, copy_index_node(coord, copy), copy->storage))
        manifests_order(coord, &checkpoint);
    else
        replication_order(pass, &target);
    /* It is waited for even if no disk works, since nobody else has this state. */
    commit_note_pending(coord, id.save.state.step);
}

void commit_advance(const struct pass *pass)
{
    struct coord *coord = pass->coord;
    struct save_id last = {0};
    /* The final plan rests on the newest checkpoint, which must stay the newest. */
    if (coord->job.resume_from != 0 || coord->job.disowned ||
        coord->store.database_problem != NULL || coord->job.record.spec.total_steps == 0 ||
        (job_has_ended(coord->job.outcome) && coord->job.ends_with_state))
        return;
    EACH (copy, &coord->copy_index, items) {
        if (is_exit_save_candidate(coord, copy))
            advance_exit_save(pass, copy);
        if (coord->change.current.plan.number == 0 ||
            saves_equal(copy->stored_copy.id.save, last) ||
            !is_candidate(coord, &copy->stored_copy))
            continue;
        last = copy->stored_copy.id.save;
        advance_candidate(pass, copy);
    }
}

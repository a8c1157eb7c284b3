#include "coord/checkpoint/import.h"

#include <stdlib.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/checkpoint/commit.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/placements.h"
#include "coord/integrity/drift.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/lifecycle.h"
#include "coord/job/progress.h"
#include "coord/job/record.h"
#include "coord/job/resume.h"
#include "coord/job/runs.h"
#include "coord/membership/nodes.h"

enum wholeness { COMPLETE, LACKING, UNREADABLE, DAMAGED };

struct finding {
    struct checkpoint checkpoint;
    struct share_file files[MAX_SHARES];
    enum wholeness wholeness;
    const struct copy *witness; /* One of its durable copies. */
};

struct findings {
    struct finding *items;
    uint32_t items_count;
};

/* A save that this database ordered and never committed is not foreign, only unfinished. The plans
 * that this run made before its start have saved nothing. */
static bool is_foreign(const struct coord *coord, const struct stored_copy *stored_copy)
{
    return stored_copy->condition >= COPY_DURABLE &&
           (!runs_contain(coord, stored_copy->id.save.run_id) ||
            stored_copy->id.save.plan >
                (coord->job.started ? coord->job.record.plan : coord->takeover.recorded_plan));
}

/* The newest of the record's checkpoints that may still exist, or NULL. */
static const struct checkpoint *newest_remaining(const struct coord *coord)
{
    const struct record *record = &coord->job.record;
    for (uint32_t i = record->checkpoints_count; i > 0; i--)
        if (!placements_lack_a_share(coord, &record->checkpoints[i - 1]))
            return &record->checkpoints[i - 1];
    return NULL;
}

/* A record that has checkpoints takes in only those of the same job that are further than any that
 * remains of its own. */
static bool is_of_interest(const struct coord *coord, const struct stored_copy *stored_copy)
{
    struct save_id id = stored_copy->id.save;
    if (!is_foreign(coord, stored_copy) ||
        (checkpoints_newest(coord) != NULL && !same_job(id.run_id, coord->job.record.run_id)))
        return false;
    const struct checkpoint *own = newest_remaining(coord);
    return own == NULL || id.state.step > own->id.state.step;
}

/* Whether the copy is of a durable and valid save of this job that commit.c will not commit. */
static bool is_unrecorded(const struct coord *coord, const struct stored_copy *stored_copy)
{
    struct save_id id = stored_copy->id.save;
    const struct checkpoint *newest = checkpoints_newest(coord);
    return stored_copy->condition == COPY_DURABLE && !is_foreign(coord, stored_copy) &&
           lineage_contains(&coord->job.record.lineage, id.state) &&
           !drift_doubts(coord, id.state.step) && !save_is_corrupt(id, coord->job.record.corrupt) &&
           (newest == NULL || id.state.step > newest->id.state.step) &&
           (is_exit_save(id) || !drift_approves(coord, id));
}

static enum wholeness examine_share(const struct coord *coord, struct finding *finding,
                                    struct share_id id)
{
    struct copies copies = copy_index_of(coord, id);
    enum wholeness wholeness = LACKING;
    EACH (copy, &copies, items) {
        if (copy_index_node(coord, copy) == NULL)
            continue;
        if (copy->stored_copy.condition == COPY_DURABLE) {
            finding->checkpoint.id = copy->stored_copy.id.save;
            finding->files[id.share] = copy->stored_copy.file;
            finding->witness = copy;
            return COMPLETE;
        }
        if (copy->stored_copy.condition == COPY_UNREADABLE)
            wholeness = UNREADABLE;
        if (copy->stored_copy.condition == COPY_DAMAGED && wholeness == LACKING)
            wholeness = DAMAGED;
    }
    return wholeness;
}

/* Returns the checkpoints that have a wanted copy, oldest first. */
static struct findings find_checkpoints(const struct coord *coord,
                                        bool (*wanted)(const struct coord *,
                                                       const struct stored_copy *))
{
    struct findings findings = {0};
    struct share_id last = {0};
    EACH (copy, &coord->copy_index, items) {
        struct share_id id = {copy->stored_copy.id.save, 0, copy->stored_copy.id.shares};
        if (shares_equal(id, last) || copy_index_node(coord, copy) == NULL ||
            !wanted(coord, &copy->stored_copy))
            continue;
        struct finding *finding = APPEND(&findings, items);
        finding->checkpoint = (struct checkpoint){id.save, .files_count = id.shares};
        for (last = id; id.share < id.shares; id.share++)
            finding->wholeness = max_u64(finding->wholeness, examine_share(coord, finding, id));
    }
    return findings;
}

static bool refuse(struct coord *coord, const char *reason)
{
    lifecycle_conclude(coord, JOB_FAILED, false, reason);
    return false;
}

/* The job must never wait for checkpoints that were removed after the record was stored. */
static void drop_removed(struct coord *coord)
{
    const struct record *record = &coord->job.record;
    for (uint32_t i = record->checkpoints_count; i > 0; i--)
        if (placements_lack_a_share(coord, &record->checkpoints[i - 1]))
            checkpoints_drop(coord, &record->checkpoints[i - 1]);
}

static void adopt(struct coord *coord, const struct findings *findings,
                  const struct finding *newest)
{
    const struct record *record = &coord->job.record;
    bool had_any = record->checkpoints_count > 0;
    runs_adopt(coord, newest->checkpoint.id.run_id);
    record_forget_lineage(coord);
    record_clear_corrupt_from(coord);
    drop_removed(coord);
    EACH (finding, findings, items) {
        finding->checkpoint.files = finding->files;
        if (finding->wholeness == COMPLETE)
            placements_update(coord, checkpoints_append(coord, &finding->checkpoint));
        else if (finding > newest)
            events_emit(coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
                        "the checkpoint of step %" PRIu64 " is %s, and cannot be used",
                        finding->checkpoint.id.state.step,
                        finding->wholeness == DAMAGED ? "damaged" : "incomplete");
    }
    /* Plan numbers must go on rising, since they say which of two saves is the newer. */
    EACH (copy, &coord->copy_index, items) {
        if (!same_job(copy->stored_copy.id.save.run_id, record->run_id))
            continue;
        runs_remember(coord, copy->stored_copy.id.save.run_id);
        record_raise_plan(coord, copy->stored_copy.id.save.plan);
    }
    progress_start_from(coord, newest->checkpoint.id.state.step);
    record_revise(coord);
    if (record->origin.step == coord->job.head)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "this is a new job, which goes on from the checkpoint of step %" PRIu64
                    " in %s",
                    coord->job.head, record->origin.place);
    else if (had_any)
        events_emit(coord, EVENT_WARNING, NULL, NULL,
                    "the job's database is older than its checkpoints; going on from the newest, "
                    "of step %" PRIu64,
                    coord->job.head);
    else
        events_emit(
            coord, EVENT_WARNING, NULL, NULL,
            "the job's database is new or was lost; adopted the %u complete checkpoint%s that "
            "it found, up to step %" PRIu64,
            record->checkpoints_count, plural(record->checkpoints_count), coord->job.head);
}

static void ask_manifest(struct coord *coord, const struct finding *finding)
{
    struct import *import = &coord->import;
    xreplace(&import->waiting_for, "reading the manifest of the checkpoint of step %" PRIu64,
             finding->checkpoint.id.state.step);
    if (!context_is_due(coord, import->ask_at_ms))
        return;
    import->asked = finding->checkpoint.id;
    import->ask_at_ms = coord->now_ms + HEARTBEAT_MS;
    context_send(coord, TO_NODE, finding->witness->incarnation,
                 (struct message){MSG_ASK_MANIFEST,
                                  .ask_manifest = {finding->witness->storage, import->asked}});
}

/* The shares that a newer checkpoint lacks may be on a node that has yet to join. */
static bool awaits_shares(struct coord *coord, const struct findings *findings,
                          const struct finding *newest)
{
    struct import *import = &coord->import;
    if (!import->has_begun)
        import->began_ms = coord->now_ms;
    import->has_begun = true;
    bool patient = !coord->options.one_machine &&
                   ((newest == NULL && checkpoints_newest(coord) == NULL) ||
                    !context_is_due(coord, import->began_ms + LONG_DEADLINE_MS));
    bool waits = false;
    EACH (finding, findings, items) {
        if ((newest != NULL && finding <= newest) ||
            !(finding->wholeness == UNREADABLE || (finding->wholeness == LACKING && patient)))
            continue;
        waits = true;
        xreplace(&import->waiting_for,
                 "the job's database is %s, and the checkpoint of step %" PRIu64 " %s",
                 checkpoints_newest(coord) == NULL ? "new" : "older than its folders",
                 finding->checkpoint.id.state.step,
                 finding->wholeness == UNREADABLE
                     ? "cannot be read; see `paceline events`"
                     : "is not complete; start the nodes that have its other shares");
    }
    return waits;
}

static bool settle(struct coord *coord, const struct findings *findings)
{
    const struct finding *newest = NULL;
    EACH (finding, findings, items) {
        if (!same_job(finding->checkpoint.id.run_id, findings->items->checkpoint.id.run_id))
            return refuse(coord,
                          "the folders hold checkpoints of different jobs, and the job's database "
                          "is new; give each job a --dir and a --checkpoint-dir of its own");
        if (finding->wholeness == COMPLETE)
            newest = finding;
    }
    if (awaits_shares(coord, findings, newest))
        return false;
    if (newest == NULL && checkpoints_newest(coord) != NULL)
        return true;
    if (newest == NULL)
        return refuse(coord, "the job's database is new, and every checkpoint in its folders is "
                             "damaged or incomplete; `paceline checkpoint verify` names the files. "
                             "Restore them, or start anew with other folders");
    if (!saves_equal(coord->import.matched, newest->checkpoint.id) ||
        coord->change.phase != PHASE_STEADY) {
        ask_manifest(coord, newest);
        return false;
    }
    adopt(coord, findings, newest);
    return true;
}

static bool refuse_partials(struct coord *coord)
{
    struct strbuf text;
    EACH_WITH_DISK (node, coord) {
        for (enum storage_kind kind = 0; kind < STORAGE_KINDS; kind++) {
            const struct inventory *storage = copy_index_storage(coord, node, kind);
            if (storage == NULL || storage->partial.plan == 0 ||
                runs_contain(coord, storage->partial.run_id))
                continue;
            strbuf_set(&text,
                       "the job's database is new, and %s has a checkpoint of step %" PRIu64
                       " that lacks its manifest or its shares; restore them, or start anew with "
                       "other folders",
                       kind == STORAGE_NODE ? node->name : "the " SHARED_DIR_NAME,
                       storage->partial.state.step);
            return refuse(coord, text.text);
        }
    }
    return true;
}

/* Whether a node or a folder shows that the job went on after the record was stored. */
static bool record_is_outdated(const struct coord *coord)
{
    EACH (copy, &coord->copy_index, items)
        if (is_foreign(coord, &copy->stored_copy) &&
            same_job(copy->stored_copy.id.save.run_id, coord->job.record.run_id))
            return true;
    return coord->takeover.took_job;
}

/* The lost coordinator may have found the record's newest checkpoint damaged, and removed it. */
static void fall_back_on_remaining(struct coord *coord)
{
    const struct checkpoint *remaining = newest_remaining(coord);
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (remaining == NULL || remaining == newest || !record_is_outdated(coord))
        return;
    uint64_t step = remaining->id.state.step;
    events_emit(coord, EVENT_WARNING, NULL, NULL,
                "the job's database is from an earlier time, and its checkpoint of step %" PRIu64
                " has been removed since; going on from that of step %" PRIu64,
                newest->id.state.step, step);
    drop_removed(coord);
    progress_start_from(coord, step);
    record_revise(coord);
}

bool import_settle(struct coord *coord)
{
    struct findings findings = find_checkpoints(coord, is_of_interest);
    bool settled = findings.items_count > 0
                       ? settle(coord, &findings)
                       : checkpoints_newest(coord) != NULL || refuse_partials(coord);
    free(findings.items);
    if (settled)
        fall_back_on_remaining(coord);
    return settled;
}

void import_take_durable(struct coord *coord)
{
    struct error why_not;
    if (coord->store.database_problem != NULL || coord->job.disowned ||
        coord->job.resume_from != 0 || (!coord->job.started && resume_pending_step(coord) != 0) ||
        (job_has_ended(coord->job.outcome) &&
         (coord->job.ends_with_state || !coord->job.started)) ||
        !nodes_have_all_reported(coord) || !copy_index_is_complete(coord, true, &why_not))
        return;
    struct findings findings = find_checkpoints(coord, is_unrecorded);
    EACH (finding, &findings, items) {
        finding->checkpoint.files = finding->files;
        if (finding->wholeness != COMPLETE || !is_unrecorded(coord, &finding->witness->stored_copy))
            continue;
        struct state_version state = finding->checkpoint.id.state;
        if (!drift_leavers_have_voted(coord, state)) {
            commit_note_pending(coord, state.step);
            break;
        }
        if (drift_leavers_agree(coord, state))
            record_set_checked_at(coord, state.step);
        commit_checkpoint(coord, &finding->checkpoint, "");
        if (coord->job.started)
            continue;
        progress_start_from(coord, state.step);
        resume_on_exit_save(coord,
                            (struct early_end){finding->witness->stored_copy.ends, state.step});
    }
    free(findings.items);
}

void import_on_manifest(struct coord *coord, const struct manifest_info *manifest)
{
    struct error error;
    struct report report;
    struct save_id id = manifest->checkpoint.id;
    if (coord->job.started || id.plan == 0 || !saves_equal(id, coord->import.asked) ||
        saves_equal(id, coord->import.matched) ||
        !description_check(&manifest->description, &error))
        return;
    struct earlier_job earlier = {manifest->spec,      manifest->description, manifest->origin,
                                  manifest->early_end, id.state.step,         manifest->passes};
    struct applicant applicant = {coord->job.record.spec, coord->job.record.description};
    earlier.spec.total_steps = manifest->description.steps;
    resume_on_manifest(coord, manifest);
    if (!resume_is_possible(coord, &earlier, &applicant, &report)) {
        char *reason = xformat("the checkpoint of step %" PRIu64 " that was found does not fit: %s",
                               id.state.step, report.text);
        refuse(coord, reason);
        free(reason);
    } else if (coord->options.exact && manifest->threads != 0 &&
               manifest->threads != coord->job.record.threads) {
        error_set(&error,
                  "the checkpoints that were found are of an exact job with %u thread%s; start the "
                  "coordinator with OMP_NUM_THREADS=%u",
                  manifest->threads, plural(manifest->threads), manifest->threads);
        refuse(coord, error.text);
    } else {
        resume_take_over(coord, &earlier, &applicant);
        coord->import.matched = id;
    }
}

void import_warn_of_foreign(struct coord *coord, struct node *node)
{
    EACH (storage, node->heartbeat, storages) {
        EACH (stored_copy, storage, stored_copies) {
            struct save_id id = stored_copy->id.save;
            bool known = runs_contain(coord, id.run_id);
            /* An earlier run may have come further than this one. Its checkpoint is pruned once it
             * is passed. */
            bool further = id.run_id != coord->job.record.run_id &&
                           stored_copy->condition == COPY_DURABLE &&
                           id.state.step > coord->job.head && coord->job.record.resumed_from == 0;
            if (!coord->job.trained || node->storage.warned_of_foreign ||
                !(is_foreign(coord, stored_copy) || further))
                continue;
            node->storage.warned_of_foreign = true;
            events_emit(coord, EVENT_WARNING, node->name, NULL,
                        "%s%s holds a checkpoint of step %" PRIu64
                        " that is not among this job's; it is not used, and %s",
                        storage == node->heartbeat->storages ? "the folder of "
                                                             : "the " SHARED_DIR_NAME,
                        storage == node->heartbeat->storages ? node->name : "", id.state.step,
                        known ? "is removed once the job has passed it" : "never removed");
        }
    }
}

void import_clear(struct import *import)
{
    free(import->waiting_for);
}

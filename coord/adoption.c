/* Checkpoints that the database does not know: it has been lost or is from a backup, this
 * cluster has only the --checkpoint-dir, or a node has saved by itself. The database adopts those
 * that are complete and further than its own, and never starts afresh beside any. */
#include <stdlib.h>

#include "common/must.h"
#include "coord/core.h"

enum wholeness { COMPLETE, LACKING, UNREADABLE, DAMAGED };

struct finding {
    struct checkpoint checkpoint;
    struct share_file files[MAX_SHARES];
    enum wholeness wholeness;
    const struct copy *witness; /* A sealed one. */
};

struct findings {
    struct finding *items;
    uint32_t items_count;
};

/* A save of this database that it never published is no stranger, only unfinished. The plans
 * that this run has made before its start have saved nothing. */
static bool is_stranger(const struct coord *coord, const struct holding *holding)
{
    return holding->condition >= COPY_SEALED &&
           (!publish_knows_series(coord, holding->id.save.series) ||
            holding->id.save.attempt >
                (coord->started ? coord->record.plan : coord->recovery.recorded_plan));
}

/* Beside checkpoints of its own, the database cares only for those that have carried it further. */
static bool is_of_interest(const struct coord *coord, const struct holding *holding)
{
    const struct checkpoint *own = publish_newest(coord);
    struct save_id id = holding->id.save;
    return is_stranger(coord, holding) &&
           (own == NULL ||
            (same_job(id.series, coord->record.series) && id.state.step > own->id.state.step));
}

/* One that this job has sealed, and that stands, but whose publishing the database lacks. */
static bool is_unrecorded(const struct coord *coord, const struct holding *holding)
{
    struct save_id id = holding->id.save;
    const struct checkpoint *newest = publish_newest(coord);
    return holding->condition == COPY_SEALED && !is_stranger(coord, holding) &&
           lineage_holds(&coord->record.lineage, id.state) && !drift_doubts(coord, id.state.step) &&
           !save_is_spoilt(id, coord->record.spoilt) &&
           (newest == NULL || id.state.step > newest->id.state.step) &&
           (save_is_parting(id) || !drift_approves(coord, id));
}

static enum wholeness examine_share(const struct coord *coord, struct finding *finding,
                                    struct share_id id)
{
    struct copies copies = census_of(coord, id);
    enum wholeness wholeness = LACKING;
    EACH (copy, &copies, items) {
        if (census_node(coord, copy) == NULL)
            continue;
        if (copy->holding.condition == COPY_SEALED) {
            finding->checkpoint.id = copy->holding.id.save;
            finding->files[id.share] = copy->holding.file;
            finding->witness = copy;
            return COMPLETE;
        }
        if (copy->holding.condition == COPY_UNREADABLE)
            wholeness = UNREADABLE;
        if (copy->holding.condition == COPY_DAMAGED && wholeness == LACKING)
            wholeness = DAMAGED;
    }
    return wholeness;
}

/* Oldest first. */
static struct findings look(const struct coord *coord,
                            bool (*wanted)(const struct coord *, const struct holding *))
{
    struct findings findings = {0};
    struct share_id last = {0};
    EACH (copy, &coord->census, items) {
        struct share_id id = {copy->holding.id.save, 0, copy->holding.id.shares};
        if (shares_equal(id, last) || census_node(coord, copy) == NULL ||
            !wanted(coord, &copy->holding))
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
    coord_conclude(coord, JOB_FAILED, false, reason);
    return false;
}

static void adopt(struct coord *coord, const struct findings *findings,
                  const struct finding *newest)
{
    struct record *record = &coord->record;
    bool had_any = record->checkpoints_count > 0;
    if (same_job(record->series, newest->checkpoint.id.series))
        publish_remember_series(coord, record->series);
    record->series = newest->checkpoint.id.series;
    record->lineage.starts_count = 0;
    record->spoilt_from = 0;
    /* The job must never wait for those that it has pruned since. */
    for (uint32_t i = record->checkpoints_count; i > 0; i--)
        if (placements_lack_a_share(coord, &record->checkpoints[i - 1]))
            publish_drop(coord, &record->checkpoints[i - 1]);
    EACH (finding, findings, items) {
        finding->checkpoint.files = finding->files;
        if (finding->wholeness == COMPLETE)
            placements_update(coord, publish_append(coord, &finding->checkpoint));
        else if (finding > newest)
            coord_event(coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
                        "the checkpoint of step %" PRIu64 " is %s, and cannot be used",
                        finding->checkpoint.id.state.step,
                        finding->wholeness == DAMAGED ? "damaged" : "incomplete");
    }
    /* Attempts go on rising, so that they still say which save is the newer. */
    EACH (copy, &coord->census, items) {
        if (!same_job(copy->holding.id.save.series, record->series))
            continue;
        publish_remember_series(coord, copy->holding.id.save.series);
        record->plan = max_u64(record->plan, min_u64(copy->holding.id.save.attempt, INT32_MAX));
    }
    coord->head = newest->checkpoint.id.state.step;
    coord_revise(coord);
    if (had_any)
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "the job's database is older than its checkpoints; going on from the newest, "
                    "of step %" PRIu64,
                    coord->head);
    else
        coord_event(
            coord, EVENT_WARNING, NULL, NULL,
            "the job's database is new or was lost; adopted the %u complete checkpoint%s that "
            "it found, up to step %" PRIu64,
            record->checkpoints_count, plural(record->checkpoints_count), coord->head);
}

static void ask_manifest(struct coord *coord, const struct finding *finding)
{
    struct adoption *adoption = &coord->adoption;
    must_replace(&adoption->waiting_for, "reading the manifest of the checkpoint of step %" PRIu64,
                 finding->checkpoint.id.state.step);
    if (!coord_is_due(coord, adoption->ask_at_ms))
        return;
    adoption->asked = finding->checkpoint.id;
    adoption->ask_at_ms = coord->now_ms + HEARTBEAT_MS;
    coord_send(coord, TO_NODE, finding->witness->incarnation,
               (struct message){MSG_ASK_MANIFEST,
                                .ask_manifest = {finding->witness->depot, adoption->asked}});
}

/* The shares that a newer one lacks may be on a node that is yet to join. */
static bool awaits_shares(struct coord *coord, const struct findings *findings,
                          const struct finding *newest)
{
    struct adoption *adoption = &coord->adoption;
    if (adoption->began_ms == 0)
        adoption->began_ms = coord->now_ms;
    bool patient = !coord->options.one_machine &&
                   ((newest == NULL && publish_newest(coord) == NULL) ||
                    !coord_is_due(coord, adoption->began_ms + LONG_DEADLINE_MS));
    bool waits = false;
    EACH (finding, findings, items) {
        if ((newest != NULL && finding <= newest) ||
            !(finding->wholeness == UNREADABLE || (finding->wholeness == LACKING && patient)))
            continue;
        waits = true;
        must_replace(&adoption->waiting_for,
                     "the job's database is %s, and the checkpoint of step %" PRIu64 " %s",
                     publish_newest(coord) == NULL ? "new" : "older than its folders",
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
        if (!same_job(finding->checkpoint.id.series, findings->items->checkpoint.id.series))
            return refuse(coord,
                          "the folders hold checkpoints of different jobs, and the job's database "
                          "is new; give each job a --dir and a --checkpoint-dir of its own");
        if (finding->wholeness == COMPLETE)
            newest = finding;
    }
    if (awaits_shares(coord, findings, newest))
        return false;
    if (newest == NULL && publish_newest(coord) != NULL)
        return true;
    if (newest == NULL)
        return refuse(coord, "the job's database is new, and every checkpoint in its folders is "
                             "damaged or incomplete; `paceline checkpoint verify` names the files. "
                             "Restore them, or start anew with other folders");
    if (!saves_equal(coord->adoption.matched, newest->checkpoint.id) ||
        coord->phase != PHASE_STEADY) {
        ask_manifest(coord, newest);
        return false;
    }
    adopt(coord, findings, newest);
    return true;
}

static bool refuse_remnants(struct coord *coord)
{
    struct error text;
    EACH_WITH_DISK (node, coord) {
        for (enum depot_kind kind = 0; kind < DEPOT_KINDS; kind++) {
            const struct inventory *depot = census_depot(coord, node, kind);
            if (depot == NULL || depot->remnant.attempt == 0 ||
                publish_knows_series(coord, depot->remnant.series))
                continue;
            error_set(&text,
                      "the job's database is new, and %s has a checkpoint of step %" PRIu64
                      " that lacks its manifest or its shares; restore them, or start anew with "
                      "other folders",
                      kind == DEPOT_NODE ? node->name : "the " VOLUME_NAME,
                      depot->remnant.state.step);
            return refuse(coord, text.text);
        }
    }
    return true;
}

bool adoption_settle(struct coord *coord)
{
    struct findings findings = look(coord, is_of_interest);
    bool settled = findings.items_count > 0
                       ? settle(coord, &findings)
                       : publish_newest(coord) != NULL || refuse_remnants(coord);
    free(findings.items);
    return settled;
}

void adoption_take_sealed(struct coord *coord)
{
    struct error why_not;
    if (coord->database_problem != NULL || coord->resume_from != 0 ||
        (!coord->started && admission_resume_from(coord) != 0) ||
        (job_has_ended(coord->outcome) && (coord->ends_with_state || !coord->started)) ||
        !members_have_all_reported(coord) || !census_is_complete(coord, true, &why_not))
        return;
    struct findings findings = look(coord, is_unrecorded);
    EACH (finding, &findings, items) {
        finding->checkpoint.files = finding->files;
        if (finding->wholeness != COMPLETE || !is_unrecorded(coord, &finding->witness->holding))
            continue;
        struct state_name state = finding->checkpoint.id.state;
        if (!leavers_have_voted(coord, state)) {
            raise_to(&coord->outlook.saving, state.step);
            break;
        }
        if (drift_leavers_agree(coord, state))
            coord->record.checked_at = state.step;
        publish(coord, &finding->checkpoint, "");
        if (!coord->started)
            coord->head = finding->checkpoint.id.state.step;
    }
    free(findings.items);
}

void adoption_on_manifest(struct coord *coord, const struct seal *manifest)
{
    struct error error;
    struct save_id id = manifest->checkpoint.id;
    if (coord->started || id.attempt == 0 || !saves_equal(id, coord->adoption.asked))
        return;
    /* The database that knew this is gone, as under Slurm, and the flag is still there. */
    if (manifest->resumed_from == coord->options.resume_from)
        coord->record.resumed_from = manifest->resumed_from;
    if (!admission_can_resume(coord, &manifest->spec, &coord->record.spec, id.state.step, &error)) {
        error_set(&error, "the checkpoint of step %" PRIu64 " that was found does not fit: %s",
                  id.state.step, error.text);
        refuse(coord, error.text);
    } else if (coord->options.exact && manifest->threads != 0 &&
               manifest->threads != coord->record.threads) {
        error_set(&error,
                  "the checkpoints that were found are of an exact job with %u thread%s; start the "
                  "coordinator with OMP_NUM_THREADS=%u",
                  manifest->threads, plural(manifest->threads), manifest->threads);
        refuse(coord, error.text);
    } else {
        coord->adoption.matched = id;
    }
}

void adoption_warn_of_strangers(struct coord *coord, struct node *node)
{
    EACH (depot, node->report, depots) {
        EACH (holding, depot, holdings) {
            struct save_id id = holding->id.save;
            bool known = publish_knows_series(coord, id.series);
            /* One that is further than the job, from an earlier start: it is pruned once passed. */
            bool further = id.series != coord->record.series && holding->condition == COPY_SEALED &&
                           id.state.step > coord->head && coord->record.resumed_from == 0;
            if (!coord->trained || node->warned_of_strangers ||
                !(is_stranger(coord, holding) || further))
                continue;
            node->warned_of_strangers = true;
            coord_event(coord, EVENT_WARNING, node->name, NULL,
                        "%s%s holds a checkpoint of step %" PRIu64
                        " that is not among this job's; it is not used, and %s",
                        depot == node->report->depots ? "the folder of " : "the " VOLUME_NAME,
                        depot == node->report->depots ? node->name : "", id.state.step,
                        known ? "is removed once the job has passed it" : "never removed");
        }
    }
}

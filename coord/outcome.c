/* Whether an ended job may count as a success: only if its last state is in a published checkpoint,
 * and in the --checkpoint-dir if it has one. */
#include "common/must.h"
#include "coord/core.h"

/* A volume that fails at the end gets this long to work again. */
enum { VOLUME_MS = 3000 };

void outcome_on_progress(struct coord *coord)
{
    struct record *record = &coord->record;
    if (record->redo_from != 0 && record->spoilt_from == 0 && coord->phase == PHASE_STEADY &&
        coord->current.plan.number != 0 && coord->head >= record->redo_from) {
        record->redo_from = 0;
        coord_revise(coord);
    }
    coord->furthest_head = max_u64(coord->furthest_head, coord->head);
    coord->furthest_applied = max_u64(coord->furthest_applied, coord->progress.state.step);
}

void outcome_on_plan(struct coord *coord, struct base base)
{
    if (job_has_ended(coord->outcome) && coord->ended_at_ms == 0)
        coord->ended_at_ms = coord->now_ms;
    bool is_live = base.checkpoint == NULL && base.name.plan != 0;
    /* A job that is stopping will not do those steps again. */
    if (is_live && coord->stopping && !coord_is_async(coord) &&
        base.name.step + 1 < coord->furthest_applied)
        must_replace(&coord->failure_after_stop,
                     "no worker in reach had the state of step %" PRIu64
                     ", so the steps from %" PRIu64
                     " on are lost. The same command resumes from there",
                     coord->furthest_applied, base.name.step);
    if (base.rolls_back || is_live) {
        coord->furthest_head = base.name.step;
        coord->furthest_applied = min_u64(coord->furthest_applied, base.name.step);
    }
}

/* A worker that leaves may have had a further result, and not have applied it. */
static bool has_lost_steps(const struct coord *coord)
{
    const struct checkpoint *newest = publish_newest_whole(coord);
    uint64_t saved = publish_saved_step(coord);
    if (coord->record.redo_from > saved)
        return true;
    return !coord->ends_with_state &&
           (coord->furthest_applied > saved ||
            coord->furthest_head > saved + (newest != NULL && (save_is_parting(newest->id) ||
                                                               coord->left_at == saved)));
}

static bool lacks_volume(const struct coord *coord)
{
    const struct checkpoint *newest = publish_newest(coord);
    if (coord->record.volume == NULL || newest == NULL || coord->outcome == JOB_FAILED)
        return false;
    return coord->volume.keeper != 0 && members_up(coord) > 0 && !coord->outlook.closed
               ? coord->outlook.lacks_volume
               : !placements_are_on_volume(newest);
}

static void fail(struct coord *coord, const char *reason)
{
    must_replace(&coord->reason, "%s", reason);
    coord->outcome = JOB_FAILED;
    coord->ends_with_state = false;
    coord->wake_at_ms = coord->now_ms;
    /* No plan tells of it where there is no node. */
    if (members_up(coord) == 0 && job_has_ended(coord->current.plan.outcome) &&
        coord->phase == PHASE_STEADY) {
        coord->current.plan.outcome = JOB_FAILED;
        coord_event(coord, EVENT_JOB_FAILED, NULL, NULL, "the job failed: %s", coord->reason);
    }
}

void outcome_review(struct coord *coord)
{
    struct error text;
    uint64_t saved = publish_saved_step(coord);
    if (coord->outcome != JOB_STOPPED || job_has_ended(coord->current.plan.outcome))
        return;
    if (!has_lost_steps(coord)) {
        if (coord->failure_after_stop != NULL)
            fail(coord, coord->failure_after_stop);
        return;
    }
    error_set(&text, "%s, so the steps from %" PRIu64 " on are lost",
              text_is_set(coord->reason) ? coord->reason
              : coord->record.redo_from != 0
                  ? "it was stopped before it had done the spoilt steps again"
                  : "it was stopped while no worker had the state",
              saved);
    if (coord->record.redo_from == 0)
        coord_event(coord, EVENT_STATE_LOST, NULL, NULL,
                    "no worker %s the state of step %" PRIu64 "%s, so the steps from %" PRIu64
                    " on are lost",
                    coord_is_async(coord) ? "was left to save" : "has", coord->furthest_head,
                    coord_is_async(coord) ? "" : " any more", saved);
    error_set(&text, "%s. The same command %s", text.text,
              saved > 0 ? "resumes from there" : "begins again");
    fail(coord, text.text);
}

bool outcome_awaits_volume(const struct coord *coord)
{
    return job_has_ended(coord->outcome) && !coord->outlook.closed && lacks_volume(coord);
}

/* A program that could not evaluate or export its model must not pass for a success. */
static const char *find_late_error(const struct coord *coord)
{
    EACH (node, coord, nodes)
        EACH (worker, node->report, workers)
            if (text_is_set(worker->late_error))
                return worker->late_error;
    return NULL;
}

bool outcome_is_final(struct coord *coord)
{
    struct error text;
    if (coord->outlook.closed)
        return true;
    if (coord->outcome != JOB_FAILED && members_up(coord) > 0 && find_late_error(coord) != NULL) {
        error_set(&text, "step %" PRIu64 " is done and saved, but then %s", coord->head,
                  find_late_error(coord));
        fail(coord, text.text);
        return false;
    }
    if (!lacks_volume(coord))
        return members_up(coord) == 0 || copies_are_at_rest(coord);
    if (members_up(coord) > 0 &&
        (coord->outlook.mending || !coord_is_due(coord, coord->ended_at_ms + VOLUME_MS)))
        return false;
    const struct inventory *volume =
        census_depot(coord, members_find(coord, coord->volume.keeper), DEPOT_VOLUME);
    error_set(&text,
              "step %" PRIu64 " is saved in the nodes' folders, but not in the " VOLUME_NAME
              ": %s. Keep those folders, and run the same command again to complete the copy",
              publish_newest(coord)->id.state.step,
              volume != NULL && text_is_set(volume->problem) ? volume->problem
                                                             : "no node could write it there");
    fail(coord, text.text);
    return members_up(coord) == 0;
}

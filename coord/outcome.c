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
    /* That loss has been told, and a later stop loses nothing more. */
    if (coord->head > coord->redoing_from) {
        coord->furthest_head = coord->furthest_applied = 0;
        coord->redoing_from = NEVER;
    }
    coord->furthest_head = max_u64(coord->furthest_head, coord->head);
    coord->furthest_applied = max_u64(coord->furthest_applied, coord->progress.state.step);
}

void outcome_on_plan(struct coord *coord, struct base base)
{
    if (job_has_ended(coord->outcome) && coord->ended_at_ms == 0)
        coord->ended_at_ms = coord->now_ms;
    bool is_live = base.checkpoint == NULL && base.name.plan != 0;
    if (coord->started && !job_has_ended(coord->outcome))
        coord->redoing_from = is_live ? NEVER : base.name.step;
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

static struct error explain_loss(const struct coord *coord, uint64_t saved)
{
    struct error text;
    const char *advice = "";
    bool spoilt = coord->record.redo_from != 0;
    if (!text_is_set(coord->reason)) {
        error_set(&text, "it was stopped %s",
                  spoilt ? "before it had done the spoilt steps again"
                         : "while no worker had the state");
    } else if (spoilt) {
        error_set(&text, "%s before the spoilt steps were done again", coord->reason);
    } else if (schedule_memory_problem(coord) != NULL) {
        error_set(&text, "%s (%s)", coord->reason, schedule_memory_problem(coord));
    } else if (coord->stopping) {
        error_set(&text, "%s", coord->reason);
    } else {
        error_set(&text, "%s without a save", coord->reason);
        advice = ". To have them saved, call pace_job_leave() before a C program exits, or end a "
                 "Python loop with `break`";
    }
    error_set(&text, "%s, so the steps from %" PRIu64 " on are lost%s. The same command %s",
              text.text, saved, advice, saved > 0 ? "resumes from there" : "begins again");
    return text;
}

void outcome_review(struct coord *coord)
{
    uint64_t saved = publish_saved_step(coord);
    if (coord->outcome != JOB_STOPPED || job_has_ended(coord->current.plan.outcome))
        return;
    if (!has_lost_steps(coord)) {
        if (coord->failure_after_stop != NULL)
            fail(coord, coord->failure_after_stop);
        return;
    }
    if (coord->record.redo_from == 0)
        coord_event(coord, EVENT_STATE_LOST, NULL, NULL,
                    "no worker %s the state of step %" PRIu64 "%s, so the steps from %" PRIu64
                    " on are lost",
                    coord_is_async(coord) ? "was left to save" : "has", coord->furthest_head,
                    coord_is_async(coord) ? "" : " any more", saved);
    fail(coord, explain_loss(coord, saved).text);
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

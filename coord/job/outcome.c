/* Whether an ended job may count as a success: only if its last state is in a committed checkpoint,
 * and in the --checkpoint-dir if it has one. */
#include "common/util/xalloc.h"
#include "coord/core.h"

/* A shared dir that fails at the end gets this long to work again. */
enum { SHARED_DIR_MS = 3000 };

void outcome_on_progress(struct coord *coord)
{
    struct record *record = &coord->record;
    if (record->redo_from != 0 && record->corrupt_from == 0 && coord->phase == PHASE_STEADY &&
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

void outcome_on_plan(struct coord *coord, struct recovery_point base)
{
    if (job_has_ended(coord->outcome) && coord->ended_at_ms == 0)
        coord->ended_at_ms = coord->now_ms;
    bool is_live = base.checkpoint == NULL && base.version.plan != 0;
    if (coord->started && !job_has_ended(coord->outcome))
        coord->redoing_from = is_live ? NEVER : base.version.step;
    /* A job that is stopping will not do those steps again. */
    if (is_live && coord->stopping && !coord_is_async(coord) &&
        base.version.step + 1 < coord->furthest_applied)
        xreplace(&coord->failure_after_stop,
                 "no worker in reach had the state of step %" PRIu64 ", so the steps from %" PRIu64
                 " on are lost. The same command resumes from there",
                 coord->furthest_applied, base.version.step);
    if (base.rolls_back || is_live) {
        coord->furthest_head = base.version.step;
        coord->furthest_applied = min_u64(coord->furthest_applied, base.version.step);
    }
}

/* A worker that leaves may have had a further result, and not have applied it. */
static bool has_lost_steps(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    uint64_t saved = checkpoints_saved_step(coord);
    if (coord->record.redo_from > saved)
        return true;
    return !coord->ends_with_state &&
           (coord->furthest_applied > saved ||
            coord->furthest_head >
                saved + (newest != NULL && (is_exit_save(newest->id) || coord->left_at == saved)));
}

static bool lacks_shared_dir(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (coord->record.shared_dir == NULL || newest == NULL || coord->outcome == JOB_FAILED)
        return false;
    return coord->shared_dir.writer != 0 && count_nodes_up(coord) > 0 && !coord->replication.closed
               ? coord->replication.lacks_shared_dir
               : !placements_are_on_shared_dir(newest);
}

static void fail(struct coord *coord, const char *reason)
{
    xreplace(&coord->reason, "%s", reason);
    coord->outcome = JOB_FAILED;
    coord->ends_with_state = false;
    coord->wake_at_ms = coord->now_ms;
    /* No plan tells of it where there is no node. */
    if (count_nodes_up(coord) == 0 && job_has_ended(coord->current.plan.outcome) &&
        coord->phase == PHASE_STEADY) {
        coord->current.plan.outcome = JOB_FAILED;
        coord_event(coord, EVENT_JOB_FAILED, NULL, NULL, "the job failed: %s", coord->reason);
    }
}

static struct strbuf explain_loss(const struct coord *coord, uint64_t saved)
{
    struct strbuf text;
    const char *reply_cache = "";
    bool corrupt = coord->record.redo_from != 0;
    if (!text_is_set(coord->reason)) {
        strbuf_set(&text, "it was stopped %s",
                   corrupt ? "before it had done the spoilt steps again"
                           : "while no worker had the state");
    } else if (corrupt) {
        strbuf_set(&text, "%s before the spoilt steps were done again", coord->reason);
    } else if (schedule_memory_problem(coord) != NULL) {
        strbuf_set(&text, "%s (%s)", coord->reason, schedule_memory_problem(coord));
    } else if (coord->stopping) {
        strbuf_set(&text, "%s", coord->reason);
    } else {
        strbuf_set(&text, "%s without a save", coord->reason);
        reply_cache =
            ". To have them saved, call pace_job_leave() before a C program exits, or end a "
            "Python loop with `break`";
    }
    strbuf_set(&text, "%s, so the steps from %" PRIu64 " on are lost%s. The same command %s",
               text.text, saved, reply_cache, saved > 0 ? "resumes from there" : "begins again");
    return text;
}

void outcome_review(struct coord *coord)
{
    uint64_t saved = checkpoints_saved_step(coord);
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

bool outcome_awaits_shared_dir(const struct coord *coord)
{
    return job_has_ended(coord->outcome) && !coord->replication.closed && lacks_shared_dir(coord);
}

/* A program that could not evaluate or export its model must not pass for a success. */
static const char *find_late_error(const struct coord *coord)
{
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            if (text_is_set(worker->late_error))
                return worker->late_error;
    return NULL;
}

bool outcome_is_final(struct coord *coord)
{
    struct strbuf text;
    if (coord->replication.closed)
        return true;
    if (coord->outcome != JOB_FAILED && count_nodes_up(coord) > 0 &&
        find_late_error(coord) != NULL) {
        strbuf_set(&text, "step %" PRIu64 " is done and saved, but then %s", coord->head,
                   find_late_error(coord));
        fail(coord, text.text);
        return false;
    }
    if (!lacks_shared_dir(coord))
        return count_nodes_up(coord) == 0 || replication_is_idle(coord);
    if (count_nodes_up(coord) > 0 &&
        (coord->replication.repairing || !coord_is_due(coord, coord->ended_at_ms + SHARED_DIR_MS)))
        return false;
    const struct inventory *shared_dir =
        copy_index_storage(coord, find_node(coord, coord->shared_dir.writer), STORAGE_SHARED);
    strbuf_set(&text,
               "step %" PRIu64 " is saved in the nodes' folders, but not in the " SHARED_DIR_NAME
               ": %s. Keep those folders, and run the same command again to complete the copy",
               checkpoints_newest(coord)->id.state.step,
               shared_dir != NULL && text_is_set(shared_dir->problem)
                   ? shared_dir->problem
                   : "no node could write it there");
    fail(coord, text.text);
    return count_nodes_up(coord) == 0;
}

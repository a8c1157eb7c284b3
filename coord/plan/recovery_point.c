#include "coord/plan/recovery_point.h"

#include "common/util/xalloc.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/placements.h"
#include "coord/checkpoint/reconcile.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/lifecycle.h"
#include "coord/job/progress.h"
#include "coord/job/record.h"
#include "coord/job/resume.h"
#include "coord/membership/connectivity.h"
#include "coord/membership/nodes.h"
#include "coord/plan/mode.h"
#include "coord/plan/outcome.h"
#include "coord/policy/admission.h"
#include "coord/policy/poison.h"
#include "coord/policy/streams.h"

/* The furthest state that can be reached without a checkpoint. Its plan is 0 if there is none. */
static struct state_version live_state(const struct coord *coord, enum filter filter)
{
    if (coord->job.record.corrupt_from != 0)
        return (struct state_version){0};
    return mode_of_job(coord)->furthest_state(coord, filter);
}

/* A short silence may cost a node its place in the plan, but must never discard state. */
static bool awaits_holder(struct coord *coord, struct state_version live)
{
    const struct node *silent = NULL;
    bool answered = false;
    /* A holder that is still catching up with the last recovery point needs the logs of other
     * nodes. */
    bool lacks_results = live.plan != 0 && live.step < record_last_base_step(coord);
    EACH (node, &coord->membership, nodes) {
        if ((node->had_slots || lacks_results) && node->state == NODE_DOWN &&
            !context_is_due(coord, nodes_awaited_until(coord, node)))
            silent = node;
        if (live.plan == 0 && node->state == NODE_DOWN &&
            !context_is_due(coord, mode_of_job(coord)->await_silent_until(coord, node)))
            silent = node;
        answered |= node->had_slots && node_is_member(node);
    }
    if (silent == NULL ||
        (answered && live.plan != 0 && live.step >= mode_of_job(coord)->furthest_known_step(coord)))
        return false;
    xreplace(&coord->change.waiting_for,
             "waiting up to %d seconds for %s, which may hold the newest state",
             LONG_DEADLINE_MS / 1000, silent->name);
    return true;
}

/* Does without the excluded nodes, unless that would lose work. */
static void weigh_exclusions(struct coord *coord, struct recovery_point *base)
{
    struct state_version without = live_state(coord, CONNECTED);
    bool loses_work = mode_of_job(coord)->exclusion_loses_work(coord, base->version, without);
    if (without.plan == 0 || loses_work)
        connectivity_readmit_all(coord);
    else
        base->version = without;
}

static bool anyone_is_leaving(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes) {
        if (node_is_member(node) && node_is_leaving(node))
            return true;
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && worker->admitted && worker->liveness.retiring)
                return true;
    }
    return false;
}

static enum handover judge_leavers(const struct coord *coord, struct state_version base)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    if (base.plan == 0 || (newest != NULL && newest->id.state.step >= base.step))
        return MAY_GO;
    return mode_of_job(coord)->judge_leavers(coord, base);
}

/* Lets nodes and workers go unless work would go with them. In that case the job pauses to save
 * it. */
static void weigh_leavers(struct coord *coord, struct recovery_point *base)
{
    if (!anyone_is_leaving(coord))
        return;
    enum handover handover = judge_leavers(coord, base->version);
    if (handover == MUST_SAVE)
        base->pause = PAUSE_TO_LEAVE;
    if (handover != MAY_GO)
        return;
    base->version = live_state(coord, STAYING);
    base->releases = true;
    EACH (node, &coord->membership, nodes)
        if (node_is_leaving(node))
            nodes_dismiss(node);
}

enum integrity { INTACT, ABSENT, DAMAGED };

static enum integrity inspect(struct coord *coord, const struct checkpoint *checkpoint)
{
    enum integrity integrity = INTACT;
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct strbuf reason;
        if (copy_index_holder(coord, checkpoint, share, 0) != 0)
            continue;
        if (!placements_explain_absence(coord, checkpoint, share, &reason))
            return DAMAGED;
        integrity = ABSENT;
        xreplace(&coord->change.waiting_for, "%s", reason.text);
    }
    return integrity;
}

/* In a place, nodes' disks are scratch. A checkpoint that only they had is given up once its nodes
 * are no longer waited for. */
static void drop_lost_with_nodes(struct coord *coord, struct state_version live)
{
    struct error why_not;
    uint64_t until_ms = 0;
    EACH (node, &coord->membership, nodes)
        if (node->state == NODE_DOWN)
            until_ms = max_u64(until_ms, nodes_awaited_until(coord, node));
    /* A new run knows of no node, and those with the shares may be about to start. */
    if (until_ms == 0)
        until_ms = coord->change.began_ms + LONG_DEADLINE_MS;
    for (const struct checkpoint *newest; (newest = checkpoints_newest(coord)) != NULL;) {
        if ((live.plan != 0 && live.step >= newest->id.state.step) ||
            checkpoint_is_on_shared_dir(newest) || inspect(coord, newest) != ABSENT ||
            !context_is_due(coord, until_ms) || !copy_index_is_complete(coord, false, &why_not))
            return;
        events_emit(coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
                    "the checkpoint of step %" PRIu64
                    " had not reached %s, and is lost with its nodes",
                    newest->id.state.step, coord->job.record.shared_dir);
        checkpoints_drop(coord, newest);
    }
}

/* A stale follower never beats a newer checkpoint. Returns false to wait for a share. */
static bool weigh_checkpoints(struct coord *coord, struct recovery_point *base)
{
    const struct record *record = &coord->job.record;
    uint32_t left = record->checkpoints_count;
    for (; left > 0; left--) {
        const struct checkpoint *checkpoint = &record->checkpoints[left - 1];
        if (base->version.plan != 0 && base->version.step >= checkpoint->id.state.step)
            break;
        enum integrity integrity = inspect(coord, checkpoint);
        if (integrity == ABSENT)
            return false;
        if (integrity == INTACT) {
            base->version = checkpoint->id.state;
            base->checkpoint = checkpoint;
            break;
        }
    }
    for (uint32_t i = record->checkpoints_count; i > left; i--)
        events_emit(coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
                    "the checkpoint of step %" PRIu64 " is damaged, and cannot be used",
                    record->checkpoints[i - 1].id.state.step);
    if (base->version.plan == 0 && record->checkpoints_count > 0)
        lifecycle_conclude(
            coord, JOB_FAILED, false,
            "every checkpoint is damaged; `paceline checkpoint verify` names the files. "
            "Restore them from a backup, or start anew with another --dir");
    return true;
}

/* Obeys --resume-from. Returns false to wait for a share. */
static bool go_back(struct coord *coord, struct recovery_point *base)
{
    struct strbuf text;
    const struct checkpoint *chosen = coord->job.record.checkpoints;
    while (chosen < checkpoints_newest(coord) && chosen->id.state.step < coord->job.resume_from)
        chosen++;
    enum integrity integrity = inspect(coord, chosen);
    if (integrity == ABSENT)
        return false;
    strbuf_set(&text, "the checkpoint of step %" PRIu64 " is damaged; give --resume-from another",
               coord->job.resume_from);
    if (integrity == DAMAGED)
        lifecycle_conclude(coord, JOB_FAILED, false, text.text);
    else if (chosen != checkpoints_newest(coord))
        events_emit(
            coord, EVENT_WARNING, NULL, NULL,
            "going back to step %" PRIu64
            " for --resume-from; the later checkpoints are given up, and removed once passed",
            coord->job.resume_from);
    *base = (struct recovery_point){chosen->id.state, .checkpoint = chosen};
    resume_complete(coord);
    return true;
}

/* The shares of a save may still reach the disks after its workers have gone. */
static bool awaits_save(struct coord *coord, struct state_version live)
{
    uint64_t step = coord->replication.saving;
    if (step == NEVER || (live.plan != 0 && live.step >= step))
        return false;
    xreplace(&coord->change.waiting_for,
             "waiting for the checkpoint of step %" PRIu64 " to be stored", step);
    return true;
}

/* A worker's link closes some time before its exit status is known. */
static bool awaits_exit(struct coord *coord, struct state_version live)
{
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            if (!node_is_member(node) || worker->attached ||
                !lineage_contains(&coord->job.record.lineage, worker->withheld) ||
                worker->withheld.step <= max_u64(live.step, checkpoints_saved_step(coord)))
                continue;
            xreplace(&coord->change.waiting_for,
                     "waiting for %s.%td to exit; if its status is 0, its state of step %" PRIu64
                     " is saved",
                     node->name, worker - node->heartbeat->workers, worker->withheld.step);
            return true;
        }
    }
    return false;
}

/* A node that has just come back may have saved the state that went with it. */
static bool awaits_copy_index(struct coord *coord, struct state_version live)
{
    struct error why_not;
    if ((live.plan != 0 && live.step >= nodes_known_head(coord)) ||
        copy_index_is_complete(coord, true, &why_not))
        return false;
    xreplace(&coord->change.waiting_for, "%s", why_not.text);
    return true;
}

/* A stop that comes before the start waits until the nodes' folders have been searched for
 * checkpoints. */
static bool awaits_search(struct coord *coord)
{
    if (!reconcile_may_find_more(coord))
        return false;
    xreplace(&coord->change.waiting_for, "looking for checkpoints in the nodes' folders");
    return true;
}

/* Going back to step 0 restarts the workers. The first to return must not do the steps alone, since
 * nothing would then show that the difference has come back. */
static bool awaits_restarted_workers(struct coord *coord, const struct recovery_point *base)
{
    struct error why_not;
    if (base->rolls_back || base->version.plan != 0 || coord->job.record.redo_from != 1 ||
        context_is_due(coord, coord->rollback.began_ms + LONG_DEADLINE_MS) ||
        admission_await_workers(coord, &why_not))
        return false;
    xreplace(&coord->change.waiting_for, "%s", why_not.text);
    return true;
}

static void choose_final(struct coord *coord, struct recovery_point *base)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    *base = (struct recovery_point){0};
    connectivity_readmit_all(coord);
    if (coord->job.ends_with_state && newest != NULL)
        *base = (struct recovery_point){newest->id.state, .checkpoint = newest};
}

static bool choose_while_running(struct coord *coord, struct recovery_point *base)
{
    *base = (struct recovery_point){.version = live_state(coord, MEMBERS),
                                    .rolls_back = coord->job.record.corrupt_from != 0};
    if (!base->rolls_back && awaits_holder(coord, base->version))
        return false;
    if (!base->rolls_back && awaits_exit(coord, base->version))
        return false;
    if (awaits_copy_index(coord, base->version) || awaits_save(coord, base->version))
        return false;
    weigh_exclusions(coord, base);
    weigh_leavers(coord, base);
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (coord->job.stopping && (base->version.plan == 0 ||
                                (newest != NULL && newest->id.state.step > base->version.step))) {
        lifecycle_conclude(coord, JOB_STOPPED, false, NULL);
        return true;
    }
    if (coord->job.resume_from != 0)
        return go_back(coord, base);
    if (context_has_place(coord))
        drop_lost_with_nodes(coord, base->version);
    newest = checkpoints_newest(coord);
    if (!weigh_checkpoints(coord, base) || awaits_restarted_workers(coord, base))
        return false;
    if ((base->checkpoint != NULL || base->version.plan == 0) &&
        base->version.step < coord->job.head && !base->rolls_back)
        poison_on_setback(coord, base->version.step);
    uint64_t presave_step = poison_presave_step(coord, base->version.step);
    if (poison_is_fatal(coord) &&
        base->version.step <= (newest == NULL ? 0 : newest->id.state.step))
        poison_fail_job(coord);
    else if (poison_is_fatal(coord) && base->pause == NO_PAUSE)
        base->pause = PAUSE_BEFORE_POISON;
    if (base->pause == NO_PAUSE && presave_step != NEVER &&
        (presave_step == base->version.step || !coord->job.stopping))
        base->pause = PAUSE_BEFORE_POISON;
    /* The last coordinator may have died between committing the final state and announcing the
     * end. */
    if (base->checkpoint == NULL && newest != NULL && newest->gone_since_ms == 0 &&
        newest->id.state.step >= progress_total_steps(coord))
        lifecycle_conclude(coord, JOB_FINISHED, true, NULL);
    if (streams_weigh(coord, base))
        return true;
    xreplace(&coord->change.waiting_for, "waiting for %s, as each step needs a batch of every rank",
             coord->streams.awaited.text);
    return false;
}

bool recovery_point_choose(struct coord *coord, struct recovery_point *base)
{
    *base = (struct recovery_point){0};
    if (mode_of_job(coord)->stop_is_tentative(coord)) {
        struct state_version live = live_state(coord, MEMBERS);
        if (max_u64(coord->job.head, live.step) > checkpoints_saved_step(coord))
            lifecycle_reopen(coord);
        else if (awaits_holder(coord, live))
            return false;
    }
    if (coord->job.stopping && !coord->job.started) {
        /* A coordinator that has restarted may not have heard from those with the state yet. */
        if (!job_has_ended(coord->job.outcome) &&
            (awaits_holder(coord, base->version) || awaits_search(coord) ||
             awaits_save(coord, base->version)))
            return false;
        lifecycle_conclude(coord, JOB_STOPPED, false, NULL);
    }
    if (coord->job.started && !job_has_ended(coord->job.outcome) &&
        !choose_while_running(coord, base))
        return false;
    outcome_review(coord);
    if (job_has_ended(coord->job.outcome))
        choose_final(coord, base);
    return true;
}

/* Choosing a plan's base from the answers of the frozen brokers. */
#include "common/util/xalloc.h"
#include "coord/core.h"

uint32_t last_plan_with_base(const struct coord *coord)
{
    return lineage_at(&coord->record.lineage, NEVER).plan;
}

static bool is_logged(const struct coord *coord, uint64_t step, enum filter filter)
{
    struct state_version wanted = lineage_at(&coord->record.lineage, step);
    EACH (node, coord, nodes)
        if (node_is_in(node, filter))
            EACH (name, node->heartbeat, logged)
                if (versions_equal(*name, wanted))
                    return true;
    return false;
}

static uint64_t reach(const struct coord *coord, const struct worker_heartbeat *worker,
                      enum filter filter)
{
    uint64_t step = worker->holds.step;
    while (!worker->liveness.departing && is_logged(coord, step + 1, filter))
        step++;
    return step;
}

uint64_t replay_reach(const struct coord *coord, const struct worker_heartbeat *worker)
{
    return reach(coord, worker, CONNECTED);
}

/* The furthest state that a live worker, or the servers, can reach. Its plan is 0 if none has a
 * valid one. */
static struct state_version live_base(const struct coord *coord, enum filter filter)
{
    const struct lineage *lineage = &coord->record.lineage;
    uint64_t patience = patience_ms(coord);
    struct state_version best = {0};
    if (coord->record.corrupt_from != 0)
        return best;
    if (coord_is_async(coord)) {
        const struct commit_log *commit_log = shards_best_commit_log(coord, filter);
        return commit_log == NULL ? best : commit_log->state;
    }
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_in(node, filter) && lineage_contains(lineage, worker->holds) &&
                (filter < STAYING || !worker->liveness.retiring) &&
                (filter < DEPENDABLE || !worker_is_absent(worker, patience)) &&
                (best.plan == 0 || reach(coord, worker, filter) > best.step))
                best = lineage_at(lineage, reach(coord, worker, filter));
    return best;
}

static uint64_t last_base(const struct coord *coord)
{
    const struct lineage *lineage = &coord->record.lineage;
    return lineage->starts_count == 0 ? 0 : lineage->starts[lineage->starts_count - 1].step - 1;
}

/* The most steps that the last plan is known to have built on or completed. */
static uint64_t known_head(const struct coord *coord)
{
    uint64_t head = last_base(coord);
    EACH (node, coord, nodes)
        if (node_is_member(node) && node->heartbeat->plan == last_plan_with_base(coord))
            head = max_u64(head, node->heartbeat->head);
    return head;
}

/* The same, with commits of which no worker in reach has heard. */
static uint64_t head_of_servers(const struct coord *coord)
{
    uint64_t head = known_head(coord);
    EACH (node, coord, nodes)
        if (node_is_member(node) && shards_node_has_any(coord, node))
            head = max_u64(head, node->heartbeat->server.commit_log.state.step);
    return head;
}

/* Left out for its silence, and so no holder any more, but perhaps alive. */
static bool is_ahead_of_checkpoints(const struct coord *coord, const struct node *node)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    EACH (worker, node->heartbeat, workers)
        if (node->hung_up_ms == 0 && lineage_contains(&coord->record.lineage, worker->holds) &&
            worker->holds.step > (newest == NULL ? 0 : newest->id.state.step))
            return true;
    return false;
}

/* A short deadline may exclude a node, but must never discard state. */
static bool awaits_holder(struct coord *coord, struct state_version live)
{
    const struct node *silent = NULL;
    bool answered = false;
    /* A holder that is still catching up with the last base needs the logs of other nodes. */
    bool lacks_results = live.plan != 0 && live.step < last_base(coord);
    EACH (node, coord, nodes) {
        /* While shards move, the only copy of one may be on a node that is to give it up. */
        bool may_have_shard = live.plan == 0 && (shards_node_has_any(coord, node) ||
                                                 (coord_is_async(coord) && node->message == NULL));
        if ((node->had_slots || lacks_results || may_have_shard) && node->state == NODE_DOWN &&
            !coord_is_due(coord,
                          max_u64(node->heard_at_ms, coord->change_began_ms) + LONG_DEADLINE_MS))
            silent = node;
        if (live.plan == 0 && node->state == NODE_DOWN && !coord_is_async(coord) &&
            is_ahead_of_checkpoints(coord, node) &&
            !coord_is_due(coord, node->heard_at_ms + LONG_DEADLINE_MS))
            silent = node;
        answered |= node->had_slots && node_is_member(node);
    }
    if (silent == NULL || (answered && live.plan != 0 && live.step >= head_of_servers(coord)))
        return false;
    xreplace(&coord->waiting_for,
             "waiting up to %d seconds for %s, which may hold the newest state",
             LONG_DEADLINE_MS / 1000, silent->name);
    return true;
}

/* Results that are only in a log beyond a broken link are awaited as long as a silent holder. */
static bool awaits_link(struct coord *coord, uint64_t step)
{
    if (coord->link_awaited_for != step) {
        coord->link_awaited_for = step;
        coord->link_awaited_since_ms = coord->now_ms;
        coord_event(coord, EVENT_WARNING, NULL, NULL,
                    "waiting up to %d seconds for a broken link, without which no worker reaches "
                    "step %" PRIu64,
                    LONG_DEADLINE_MS / 1000, step);
    }
    return coord->now_ms < coord->link_awaited_since_ms + LONG_DEADLINE_MS;
}

/* An excluded node may take with it one result that the others never got, but no more. */
static void weigh_exclusions(struct coord *coord, struct recovery_point *base)
{
    struct state_version without = live_base(coord, CONNECTED);
    /* A worker hears of a commit only once every server has it. */
    bool loses_work = coord_is_async(coord) ? without.step < known_head(coord)
                                            : without.step + 1 < base->version.step &&
                                                  awaits_link(coord, base->version.step);
    if (without.plan == 0 || loses_work)
        connectivity_readmit_all(coord);
    else
        base->version = without;
}

static bool anyone_is_leaving(const struct coord *coord)
{
    EACH (node, coord, nodes) {
        if (node_is_member(node) && node_is_leaving(node))
            return true;
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && worker->admitted && worker->liveness.retiring)
                return true;
    }
    return false;
}

enum handover { MAY_GO, MUST_MOVE_SHARDS, MUST_SAVE };

/* Servers need a worker to save their state, so the last one that leaves does that first. */
static enum handover judge_async_leavers(const struct coord *coord, struct state_version base)
{
    struct state_version safe = live_base(coord, STAYING);
    bool node_stays = false;
    bool worker_stays = false;
    bool worker_goes = false;
    EACH (node, coord, nodes) {
        node_stays |= node_is_in(node, STAYING);
        EACH (worker, node->heartbeat, workers) {
            bool present = node_is_connected(node) && worker->admitted;
            bool stays = node_is_in(node, STAYING) && !worker->liveness.retiring;
            worker_stays |= present && stays && !worker_is_absent(worker, patience_ms(coord));
            worker_goes |= present && !stays;
        }
    }
    bool shards_stay = safe.plan != 0 && safe.step == base.step;
    if (!shards_stay)
        return node_stays ? MUST_MOVE_SHARDS : MUST_SAVE;
    return worker_goes && !worker_stays ? MUST_SAVE : MAY_GO;
}

static enum handover judge_leavers(const struct coord *coord, struct state_version base)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    if (base.plan == 0 || (newest != NULL && newest->id.state.step >= base.step))
        return MAY_GO;
    if (coord_is_async(coord))
        return judge_async_leavers(coord, base);
    struct state_version safe = live_base(coord, DEPENDABLE);
    return safe.plan == 0 || safe.step < base.step ? MUST_SAVE : MAY_GO;
}

/* Lets nodes and workers go unless work would go with them. Then the job pauses to save it. */
static void weigh_leavers(struct coord *coord, struct recovery_point *base)
{
    if (!anyone_is_leaving(coord))
        return;
    enum handover handover = judge_leavers(coord, base->version);
    if (handover == MUST_SAVE)
        base->pause = PAUSE_TO_LEAVE;
    if (handover != MAY_GO)
        return;
    base->version = live_base(coord, STAYING);
    base->releases = true;
    EACH (node, coord, nodes)
        node->dismissed |= node_is_leaving(node);
}

enum integrity { INTACT, ABSENT, DAMAGED };

static enum integrity inspect(struct coord *coord, const struct checkpoint *checkpoint)
{
    enum integrity integrity = INTACT;
    for (uint32_t share = 0; share < checkpoint->files_count; share++) {
        struct error reason;
        if (copy_index_holder(coord, checkpoint, share, 0) != 0)
            continue;
        if (!placements_explain_absence(coord, checkpoint, share, &reason))
            return DAMAGED;
        integrity = ABSENT;
        xreplace(&coord->waiting_for, "%s", reason.text);
    }
    return integrity;
}

/* A stale follower never beats a newer checkpoint. False to wait for a share. */
static bool weigh_checkpoints(struct coord *coord, struct recovery_point *base)
{
    const struct record *record = &coord->record;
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
        coord_event(coord, EVENT_CHECKPOINT_PROBLEM, NULL, NULL,
                    "the checkpoint of step %" PRIu64 " is damaged, and cannot be used",
                    record->checkpoints[i - 1].id.state.step);
    if (base->version.plan == 0 && record->checkpoints_count > 0)
        coord_conclude(coord, JOB_FAILED, false,
                       "every checkpoint is damaged; `paceline checkpoint verify` names the files. "
                       "Restore them from a backup, or start anew with another --dir");
    return true;
}

static bool go_back(struct coord *coord, struct recovery_point *base)
{
    struct strbuf text;
    const struct checkpoint *chosen = coord->record.checkpoints;
    while (chosen < checkpoints_newest(coord) && chosen->id.state.step < coord->resume_from)
        chosen++;
    enum integrity integrity = inspect(coord, chosen);
    if (integrity == ABSENT)
        return false;
    strbuf_set(&text, "the checkpoint of step %" PRIu64 " is damaged; give --resume-from another",
               coord->resume_from);
    if (integrity == DAMAGED)
        coord_conclude(coord, JOB_FAILED, false, text.text);
    else if (chosen != checkpoints_newest(coord))
        coord_event(
            coord, EVENT_WARNING, NULL, NULL,
            "going back to step %" PRIu64
            " for --resume-from; the later checkpoints are given up, and removed once passed",
            coord->resume_from);
    *base = (struct recovery_point){chosen->id.state, .checkpoint = chosen};
    coord->record.resumed_from = coord->resume_from;
    coord->resume_from = coord->furthest_head = coord->furthest_applied = 0;
    return true;
}

/* The workers may have gone, but not their shares. */
static bool awaits_save(struct coord *coord, struct state_version live)
{
    uint64_t step = coord->replication.saving;
    if (step == NEVER || (live.plan != 0 && live.step >= step))
        return false;
    xreplace(&coord->waiting_for, "waiting for the checkpoint of step %" PRIu64 " to be stored",
             step);
    return true;
}

/* A worker's link closes some time before its exit status is known. */
static bool awaits_exit(struct coord *coord, struct state_version live)
{
    EACH (node, coord, nodes) {
        EACH (worker, node->heartbeat, workers) {
            if (!node_is_member(node) || worker->attached ||
                !lineage_contains(&coord->record.lineage, worker->withheld) ||
                worker->withheld.step <= max_u64(live.step, checkpoints_saved_step(coord)))
                continue;
            xreplace(&coord->waiting_for,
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
    if ((live.plan != 0 && live.step >= known_head(coord)) ||
        copy_index_is_complete(coord, true, &why_not))
        return false;
    xreplace(&coord->waiting_for, "%s", why_not.text);
    return true;
}

/* The same for a stop, until what the nodes have found has been looked at too. */
static bool awaits_search(struct coord *coord)
{
    if (!replication_may_find_more(coord))
        return false;
    xreplace(&coord->waiting_for, "looking for checkpoints in the nodes' folders");
    return true;
}

/* Going back to step 0 restarts the workers. The first to return must not do the steps alone, since
 * nothing would then show that the difference has come back. */
static bool awaits_restarted_workers(struct coord *coord, const struct recovery_point *base)
{
    struct error why_not;
    if (base->rolls_back || base->version.plan != 0 || coord->record.redo_from != 1 ||
        coord_is_due(coord, coord->rollback.began_ms + LONG_DEADLINE_MS) ||
        admission_may_start(coord, &why_not))
        return false;
    xreplace(&coord->waiting_for, "%s", why_not.text);
    return true;
}

static void choose_final(struct coord *coord, struct recovery_point *base)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    *base = (struct recovery_point){0};
    connectivity_readmit_all(coord);
    if (coord->ends_with_state && newest != NULL)
        *base = (struct recovery_point){newest->id.state, .checkpoint = newest};
}

static bool choose_while_running(struct coord *coord, struct recovery_point *base)
{
    *base = (struct recovery_point){.version = live_base(coord, MEMBERS),
                                    .rolls_back = coord->record.corrupt_from != 0};
    if (!base->rolls_back && awaits_holder(coord, base->version))
        return false;
    if (!base->rolls_back && awaits_exit(coord, base->version))
        return false;
    if (awaits_copy_index(coord, base->version) || awaits_save(coord, base->version))
        return false;
    weigh_exclusions(coord, base);
    weigh_leavers(coord, base);
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (coord->stopping && (base->version.plan == 0 ||
                            (newest != NULL && newest->id.state.step > base->version.step))) {
        coord_conclude(coord, JOB_STOPPED, false, NULL);
        return true;
    }
    if (coord->resume_from != 0)
        return go_back(coord, base);
    if (!weigh_checkpoints(coord, base) || awaits_restarted_workers(coord, base))
        return false;
    if ((base->checkpoint != NULL || base->version.plan == 0) && base->version.step < coord->head &&
        !base->rolls_back)
        poison_on_setback(coord, base->version.step);
    uint64_t presave_step = poison_presave_step(coord, base->version.step);
    if (poison_is_fatal(coord) &&
        base->version.step <= (newest == NULL ? 0 : newest->id.state.step))
        poison_fail_job(coord);
    else if (poison_is_fatal(coord) && base->pause == NO_PAUSE)
        base->pause = PAUSE_BEFORE_POISON;
    if (base->pause == NO_PAUSE && presave_step != NEVER &&
        (presave_step == base->version.step || !coord->stopping))
        base->pause = PAUSE_BEFORE_POISON;
    /* The last coordinator may have died between publishing the final state and saying so. */
    if (base->checkpoint == NULL && newest != NULL && newest->gone_since_ms == 0 &&
        newest->id.state.step >= coord->record.spec.total_steps)
        coord_conclude(coord, JOB_FINISHED, true, NULL);
    return true;
}

/* Such a stop rests on old reports: a worker may have come back and made commits since. */
static bool has_stopped_servers_unsaved(const struct coord *coord)
{
    return coord->outcome == JOB_STOPPED && coord->stopping && !coord->ends_with_state &&
           !text_is_set(coord->reason) && plan_has_servers(&coord->current.plan) &&
           !job_has_ended(coord->current.plan.outcome);
}

bool recovery_point_choose(struct coord *coord, struct recovery_point *base)
{
    *base = (struct recovery_point){0};
    if (has_stopped_servers_unsaved(coord)) {
        struct state_version live = live_base(coord, MEMBERS);
        if (max_u64(coord->head, live.step) > checkpoints_saved_step(coord))
            coord->outcome = JOB_WAITING;
        else if (awaits_holder(coord, live))
            return false;
    }
    if (coord->stopping && !coord->started) {
        /* A coordinator that has restarted may not have heard from those with the state yet. */
        if (!job_has_ended(coord->outcome) &&
            (awaits_holder(coord, base->version) || awaits_search(coord)))
            return false;
        coord_conclude(coord, JOB_STOPPED, false, NULL);
    }
    if (coord->started && !job_has_ended(coord->outcome) && !choose_while_running(coord, base))
        return false;
    outcome_review(coord);
    if (job_has_ended(coord->outcome))
        choose_final(coord, base);
    return true;
}

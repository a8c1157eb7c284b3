#include "coord/plan/outcome.h"

#include "common/util/text.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/reconcile.h"
#include "coord/checkpoint/schedule.h"
#include "coord/checkpoint/shared_dir.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"

/* A shared dir that fails at the end gets this long to work again. A bucket's faults often pass. */
enum { SHARED_DIR_MS = 3000, BUCKET_MS = 120000 };

void outcome_on_plan(struct coord *coord, uint64_t base_step, bool is_live)
{
    struct strbuf text;
    if (!is_live || !coord->job.stopping || kind_of_job(coord)->state_on_servers ||
        base_step + 1 >= coord->job.furthest_applied)
        return;
    strbuf_set(&text,
               "no worker in reach had the state of step %" PRIu64 ", so the steps from %" PRIu64
               " on are lost. The same command resumes from there",
               coord->job.furthest_applied, base_step);
    lifecycle_fail_after_stop(coord, text.text);
}

/* A worker that leaves may have been given one further result, and not have applied it. */
static bool has_lost_steps(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    uint64_t saved = checkpoints_saved_step(coord);
    if (coord->job.record.redo_from > saved)
        return true;
    return !coord->job.ends_with_state &&
           (coord->job.furthest_applied > saved ||
            coord->job.furthest_head >
                saved + (newest != NULL &&
                         (is_exit_save(newest->id) || coord->leavers.left_at == saved)));
}

static bool lacks_shared_dir(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (coord->job.record.shared_dir == NULL || newest == NULL || coord->job.outcome == JOB_FAILED)
        return false;
    return coord->shared_dir.writer != 0 && nodes_count_up(coord) > 0 && !coord->replication.closed
               ? coord->replication.lacks_shared_dir
               : !checkpoint_is_on_shared_dir(newest);
}

static void fail(struct coord *coord, const char *reason)
{
    lifecycle_overrule(coord, reason);
    /* With no node left, no further plan will announce the failure. */
    if (nodes_count_up(coord) == 0 && job_has_ended(coord->change.current.plan.outcome) &&
        coord->change.phase == PHASE_STEADY) {
        coord->change.current.plan.outcome = JOB_FAILED;
        events_emit(coord, EVENT_JOB_FAILED, NULL, NULL, "the job failed: %s", coord->job.reason);
    }
}

static struct strbuf explain_loss(const struct coord *coord, uint64_t saved)
{
    struct strbuf text;
    const char *advice = "";
    bool corrupt = coord->job.record.redo_from != 0;
    if (!text_is_set(coord->job.reason)) {
        strbuf_set(&text, "it was stopped %s",
                   corrupt ? "before it had done the corrupt steps again"
                           : "while no worker had the state");
    } else if (corrupt) {
        strbuf_set(&text, "%s before the corrupt steps were done again", coord->job.reason);
    } else if (schedule_memory_problem(coord) != NULL) {
        strbuf_set(&text, "%s (%s)", coord->job.reason, schedule_memory_problem(coord));
    } else if (coord->job.stopping) {
        strbuf_set(&text, "%s", coord->job.reason);
    } else {
        strbuf_set(&text, "%s without a save", coord->job.reason);
        advice = ". To have them saved, call pace_job_leave() before a C program exits, or end a "
                 "Python loop with `break`";
    }
    strbuf_set(&text, "%s, so the steps from %" PRIu64 " on are lost%s. The same command %s",
               text.text, saved, advice, saved > 0 ? "resumes from there" : "begins again");
    return text;
}

void outcome_review(struct coord *coord)
{
    uint64_t saved = checkpoints_saved_step(coord);
    if (coord->job.outcome != JOB_STOPPED || job_has_ended(coord->change.current.plan.outcome))
        return;
    if (!has_lost_steps(coord)) {
        if (coord->job.failure_after_stop != NULL)
            fail(coord, coord->job.failure_after_stop);
        return;
    }
    if (coord->job.record.redo_from == 0)
        events_emit(coord, EVENT_STATE_LOST, NULL, NULL,
                    "no worker %s the state of step %" PRIu64 "%s, so the steps from %" PRIu64
                    " on are lost",
                    kind_of_job(coord)->state_on_servers ? "was left to save" : "has",
                    coord->job.furthest_head,
                    kind_of_job(coord)->state_on_servers ? "" : " any more", saved);
    fail(coord, explain_loss(coord, saved).text);
}

bool outcome_awaits_shared_dir(const struct coord *coord)
{
    return job_has_ended(coord->job.outcome) && !coord->replication.closed &&
           lacks_shared_dir(coord);
}

/* A program that could not evaluate or export its model must not pass for a success. */
static const char *find_late_error(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (text_is_set(worker->late_error))
                return worker->late_error;
    return NULL;
}

static bool find_unfinished_worker(const struct coord *coord, struct strbuf *name)
{
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; i < node->heartbeat->workers_count; i++) {
            if (node->heartbeat->workers[i].must_finish) {
                strbuf_set(name, "%s.%u", node->name, i);
                return true;
            }
        }
    }
    return false;
}

bool outcome_is_final(struct coord *coord)
{
    struct strbuf text;
    if (coord->replication.closed)
        return true;
    if (coord->job.outcome != JOB_FAILED && nodes_count_up(coord) > 0 &&
        find_late_error(coord) != NULL) {
        strbuf_set(&text, "step %" PRIu64 " is done and saved, but then %s", coord->job.head,
                   find_late_error(coord));
        fail(coord, text.text);
        return false;
    }
    if (coord->job.outcome != JOB_FAILED && find_unfinished_worker(coord, &text)) {
        strbuf_set(&text,
                   "step %" PRIu64 " is done and saved, but then %s was lost in work that no other "
                   "worker does. Run the same command again, which does only what follows the loop",
                   coord->job.head, text.text);
        fail(coord, text.text);
        return nodes_count_up(coord) == 0;
    }
    if (!lacks_shared_dir(coord))
        return nodes_count_up(coord) == 0 || reconcile_is_idle(coord);
    uint64_t patience_ms = shared_dir_is_bucket(coord) ? BUCKET_MS : SHARED_DIR_MS;
    if (nodes_count_up(coord) > 0 && (coord->replication.repairing ||
                                      !context_is_due(coord, coord->job.ended_at_ms + patience_ms)))
        return false;
    const struct inventory *shared_dir =
        copy_index_storage(coord, nodes_find(coord, coord->shared_dir.writer), STORAGE_SHARED);
    strbuf_set(&text,
               "step %" PRIu64 " is saved in the nodes' folders, but not in the " SHARED_DIR_NAME
               ": %s. Keep those folders, and run the same command again to complete the copy",
               checkpoints_newest(coord)->id.state.step,
               shared_dir != NULL && text_is_set(shared_dir->problem)
                   ? shared_dir->problem
                   : "no node could write it there");
    fail(coord, text.text);
    return nodes_count_up(coord) == 0;
}

#include "coord/checkpoint/reconcile.h"

#include "common/util/assert.h"
#include "coord/checkpoint/commit.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/checkpoint/exit_saves.h"
#include "coord/checkpoint/import.h"
#include "coord/checkpoint/placements.h"
#include "coord/checkpoint/replication.h"
#include "coord/job/checkpoints.h"
#include "coord/membership/nodes.h"

void reconcile_init(struct coord *coord)
{
    coord->replication = (struct replication){.saving = NEVER, .stuck = NEVER};
}

static void repair(const struct pass *pass, struct checkpoint *checkpoint)
{
    struct coord *coord = pass->coord;
    struct target target = {checkpoint, .committed = true};
    bool busy = replication_order(pass, &target);
    coord->replication.repairing |= busy;
    if (checkpoint == checkpoints_newest(coord))
        coord->replication.lacks_shared_dir =
            target.lacks_shared_dir || target.shared_dir_lacks_manifest;
    if (pass->may_repair)
        placements_note_absence(coord, checkpoint,
                                target.lacks_manifest > 0 && target.manifests_awaited == 0);
    if (!pass->may_repair || target.in_doubt)
        return;
    if (busy || target.lacks_manifest == 0)
        placements_report_losses(coord, checkpoint, busy,
                                 !target.lacks_second && !target.lacks_shared_dir &&
                                     !target.lacks_archive);
    if (!busy && target.lacks_manifest == 0)
        placements_update(coord, checkpoint);
}

static struct pass begin_pass(struct coord *coord)
{
    struct error why_not;
    bool searched = copy_index_is_complete(coord, true, &why_not);
    bool known = coord->change.current.plan.number != 0 && searched;
    struct pass pass = {coord, .may_repair = known && coord->job.started &&
                                             coord->now_ms >= coord->leases.verifying_until_ms};
    EACH_WITH_DISK (node, coord) {
        pass.anyone_stays |=
            node_is_member(node) && node->state == NODE_UP && node != &coord->membership.archive;
        node->storage.handed_on = node->state == NODE_DRAINING;
        node->storage.tasks.copy_tasks_count = 0;
        node->storage.tasks.manifests[STORAGE_NODE].due =
            node->storage.tasks.manifests[STORAGE_SHARED].due = false;
    }
    context_clear_reconcile_request(coord);
    coord->replication = (struct replication){coord->now_ms + HEARTBEAT_MS, NEVER, NEVER,
                                              .repairing = !pass.may_repair && coord->job.started,
                                              .searched = searched};
    return pass;
}

/* With no node staying, only the place would outlast the job's machines. */
static void hold_last_nodes(const struct pass *pass)
{
    struct coord *coord = pass->coord;
    EACH (node, &coord->membership, nodes)
        if (context_has_place(coord) && !pass->anyone_stays && coord->replication.lacks_shared_dir)
            node->storage.handed_on = false;
}

bool reconcile_advance(struct coord *coord)
{
    if (coord->replication.closed ||
        !(coord->reconcile_requested || context_is_due(coord, coord->replication.due_ms)))
        return false;
    const struct checkpoint *newest = checkpoints_newest(coord);
    /* A lower --keep takes effect once the newest checkpoint is known to load, even if no disk has
     * room for another. */
    if (newest != NULL &&
        (coord->job.head > newest->id.state.step || coord->job.outcome == JOB_FINISHED))
        checkpoints_trim(coord);
    exit_saves_compare(coord);
    struct pass pass = begin_pass(coord);
    commit_advance(&pass);
    import_take_durable(coord);
    for (uint32_t i = coord->job.record.checkpoints_count; i > 0; i--) {
        struct checkpoint *checkpoint = &coord->job.record.checkpoints[i - 1];
        repair(&pass, checkpoint);
        if (checkpoint->told_gone && checkpoints_saved_step(coord) > checkpoint->id.state.step)
            checkpoints_drop(coord, checkpoint);
    }
    hold_last_nodes(&pass);
    return true;
}

bool reconcile_may_find_more(const struct coord *coord)
{
    return coord->job.head > checkpoints_saved_step(coord) && !coord->replication.searched;
}

bool reconcile_is_idle(const struct coord *coord)
{
    if (coord->job.outcome != JOB_FINISHED || coord->change.current.plan.base.plan == 0)
        return coord->replication.saving == NEVER;
    EACH (copy, &coord->copy_index, items)
        if (!copy->stored_copy.checked &&
            replication_storage_works(coord, copy_index_node(coord, copy), copy->storage))
            return false;
    return !coord->replication.repairing;
}

void reconcile_close(struct coord *coord)
{
    ASSERT(job_has_ended(coord->job.outcome));
    coord->replication.closed = true;
}

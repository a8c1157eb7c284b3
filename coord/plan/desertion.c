#include "coord/plan/desertion.h"

#include <stdlib.h>

#include "coord/checkpoint/reconcile.h"
#include "coord/job/checkpoints.h"
#include "coord/job/kind.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/generation.h"
#include "coord/membership/nodes.h"
#include "coord/membership/stream_ranks.h"
#include "coord/plan/mode.h"
#include "coord/policy/poison.h"
#include "coord/policy/streams.h"

/* A job with streams has no length to fall short of, so it is enough that it went on past the steps
 * in which workers died. */
static bool has_outlived_its_dead(const struct coord *coord)
{
    bool any_survivor = false;
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            if (worker->state == WORKER_DEAD && worker->has_failed &&
                worker->failed_in >= coord->job.head)
                return false;
            any_survivor |= worker->state == WORKER_LEFT && worker->step == coord->job.head;
        }
    }
    return coord->job.record.spec.stream && coord->job.head > 0 && any_survivor;
}

static void end_if_deserted(struct coord *coord)
{
    bool any = false;
    bool any_dead = false;
    EACH (node, &coord->membership, nodes) {
        bool may_return =
            node->state == NODE_DOWN && coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS;
        if ((kind_has_fixed_ranks(coord) && !node->ranked) || stream_ranks_is_spare(coord, node))
            continue;
        /* A coordinator that has restarted has yet to hear of this node's workers. Where servers
         * hold the state, any of them could save it. */
        if (may_return && (node->had_slots || kind_of_job(coord)->state_on_servers) &&
            node->message == NULL)
            return;
        /* The last worker's save may be on this node's disk, or be made again there. */
        if (may_return && node->heartbeat->workers_count > 0 &&
            coord->job.furthest_applied > checkpoints_saved_step(coord))
            return;
        EACH (worker, node->heartbeat, workers) {
            if (!worker->gone && (node_is_member(node) || may_return))
                return;
            any |= node->state == NODE_UP;
            any_dead |= node->state == NODE_UP && worker->state == WORKER_DEAD;
        }
    }
    coord->saver.node = mode_of_job(coord)->choose_saver(coord);
    if (coord->saver.node != 0)
        return;
    any_dead = any_dead && !has_outlived_its_dead(coord);
    char *reason = any_dead ? poison_describe(coord) : any ? streams_explain_loss(coord) : NULL;
    if (any_dead || reason != NULL)
        lifecycle_conclude(coord, JOB_FAILED, false,
                           reason != NULL ? reason : coord->job.first_error);
    else if (any && kind_has_fixed_ranks(coord))
        lifecycle_conclude(coord, JOB_FINISHED, false, "every worker has exited with status 0");
    else if (any)
        lifecycle_conclude(coord, JOB_STOPPED, false, "every worker has exited");
    free(reason);
}

void desertion_advance(struct coord *coord)
{
    coord->saver.node = 0;
    /* While the record cannot be stored, the last worker's save is not taken up. */
    if (job_has_ended(coord->job.outcome) || !nodes_have_all_reported(coord) ||
        coord->store.database_problem != NULL)
        return;
    /* Workers that have gone may have left all their shares behind. */
    if (!reconcile_may_find_more(coord) &&
        (coord->job.started || kind_has_fixed_ranks(coord) ||
         nodes_count_up(coord) >= coord->options.min_nodes) &&
        coord->replication.saving == NEVER && !generation_is_changing(coord))
        end_if_deserted(coord);
}

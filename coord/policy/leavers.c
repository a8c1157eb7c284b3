#include "coord/policy/leavers.h"

#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

static bool another_stays_with(const struct coord *coord, uint64_t step)
{
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; node_is_connected(node) && node->state == NODE_UP &&
                             i < node->heartbeat->workers_count;
             i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            /* The last heartbeat about a holder may be some steps old. */
            bool has_state = lineage_contains(&coord->job.record.lineage, worker->holds) &&
                             (worker->holds.step >= step || planned_has_slots(coord, node, i));
            if (worker->admitted && !worker->liveness.away && !worker->liveness.retiring &&
                (has_state || kind_of_job(coord)->state_on_servers))
                return true;
        }
    }
    return false;
}

void leavers_on_heartbeat(struct coord *coord, const struct node *node)
{
    EACH (worker, node->heartbeat, workers) {
        if (worker->securing != 0 || worker->liveness.departing)
            coord->leavers.left_at = worker->applied.step;
        if (worker->securing == 0)
            continue;
        struct secure verdict = {worker->securing, (uint32_t)(worker - node->heartbeat->workers),
                                 !another_stays_with(coord, worker->applied.step)};
        context_send(coord, TO_NODE, node->incarnation,
                     (struct message){MSG_SECURE, .secure = verdict});
    }
}

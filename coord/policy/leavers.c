/* Workers that leave the loop. Such a worker may never come back, and may change its state, so the
 * last one that has the state, or can get it from the servers, saves it. The answers are given one
 * by one, so of two that leave together, the second is not told to count on the first. */
#include "coord/core.h"

static bool another_stays_with(const struct coord *coord, uint64_t step)
{
    EACH (node, coord, nodes) {
        for (uint32_t i = 0; node_is_connected(node) && node->state == NODE_UP &&
                             i < node->heartbeat->workers_count;
             i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            /* The last report of one with slots may be some steps old. */
            bool has_state = lineage_contains(&coord->record.lineage, worker->holds) &&
                             (worker->holds.step >= step || change_has_slots(coord, node, i));
            if (worker->admitted && !worker->liveness.away && !worker->liveness.retiring &&
                (has_state || coord_is_async(coord)))
                return true;
        }
    }
    return false;
}

bool leavers_have_voted(const struct coord *coord, struct state_version state)
{
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && worker->owes_fingerprint &&
                versions_equal(worker->applied, state))
                return false;
    return true;
}

void leavers_on_heartbeat(struct coord *coord, const struct node *node)
{
    EACH (worker, node->heartbeat, workers) {
        if (worker->securing != 0 || worker->liveness.departing)
            coord->left_at = worker->applied.step;
        if (worker->securing == 0)
            continue;
        struct secure verdict = {worker->securing, (uint32_t)(worker - node->heartbeat->workers),
                                 !another_stays_with(coord, worker->applied.step)};
        coord_send(coord, TO_NODE, node->incarnation,
                   (struct message){MSG_SECURE, .secure = verdict});
    }
}

#include "coord/plan/replay.h"

/* The step that a logged result leads to from this one, or 0. */
static uint64_t find_next(const struct coord *coord, uint64_t step, enum filter filter)
{
    EACH (node, &coord->membership, nodes)
        if (node_is_in(node, filter))
            EACH (logged, node->heartbeat, logged)
                if (logged->parent_step == step && logged->version.step > step &&
                    lineage_contains(&coord->job.record.lineage, logged->version))
                    return logged->version.step;
    return 0;
}

uint64_t replay_reach(const struct coord *coord, const struct worker_heartbeat *worker,
                      enum filter filter)
{
    uint64_t step = worker->holds.step;
    for (uint64_t next;
         !worker->liveness.departing && (next = find_next(coord, step, filter)) != 0;)
        step = next;
    return step;
}

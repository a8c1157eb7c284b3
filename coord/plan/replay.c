#include "coord/plan/replay.h"

static bool is_logged(const struct coord *coord, uint64_t step, enum filter filter)
{
    struct state_version wanted = lineage_at(&coord->job.record.lineage, step);
    EACH (node, &coord->membership, nodes)
        if (node_is_in(node, filter))
            EACH (logged, node->heartbeat, logged)
                if (versions_equal(*logged, wanted))
                    return true;
    return false;
}

uint64_t replay_reach(const struct coord *coord, const struct worker_heartbeat *worker,
                      enum filter filter)
{
    uint64_t step = worker->holds.step;
    while (!worker->liveness.departing && is_logged(coord, step + 1, filter))
        step++;
    return step;
}

#include "coord/membership/servers.h"

#include "coord/membership/nodes.h"

/* With equal workers a gradient misses one commit of each other worker. The default bound allows
 * for a worker that is about this many times slower. */
enum { STALENESS_PER_WORKER = 8 };

uint64_t servers_staleness_bound(const struct coord *coord)
{
    if (coord->options.staleness != NEVER)
        return coord->options.staleness;
    return STALENESS_PER_WORKER * max_u64(1, nodes_count_workers(coord));
}

bool servers_have_stripes_on(const struct coord *coord, const struct node *node)
{
    const struct server_heartbeat *server = &node->heartbeat->server;
    return server->held != 0 &&
           lineage_contains(&coord->job.record.lineage, server->commit_log.state);
}

bool servers_are_open(const struct coord *coord)
{
    EACH (node, &coord->membership, nodes)
        if (node->heartbeat->plan == coord->change.current.plan.number &&
            node->heartbeat->server.open)
            return true;
    return false;
}

#include "coord/monitor/staleness.h"

#include <math.h>

#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"
#include "coord/membership/servers.h"

void staleness_on_commit_log(struct coord *coord, const struct commit_log *commit_log)
{
    if (commit_log->init_plan > coord->staleness.log.init_plan ||
        (commit_log->init_plan == coord->staleness.log.init_plan &&
         commit_log->state.step > coord->staleness.log.state.step))
        commit_log_assign(&coord->staleness.log,
                          &(struct commit_log){commit_log->state, commit_log->init_plan,
                                               .staleness = commit_log->staleness});
}

struct staleness staleness_describe(struct coord *coord, struct arena *arena)
{
    const struct staleness_stats *stats = &coord->staleness.log.staleness;
    uint32_t count = (uint32_t)min_u64(stats->counts_count, STALENESS_BUCKETS);
    uint64_t commits = 0;
    /* The default bound falls as the workers leave, which says nothing about a job that has
     * ended. */
    if (!job_has_ended(coord->job.outcome))
        coord->staleness.bound = servers_staleness_bound(coord);
    struct staleness staleness = {
        .bound = coord->staleness.bound,
        .most = stats->most,
        .buckets = or_abort(arena_alloc(arena, count, sizeof *staleness.buckets)),
        .buckets_count = count};
    for (uint32_t i = 0; i < count; i++) {
        staleness.buckets[i] =
            (struct staleness_bucket){staleness_bucket_limit(i), stats->counts[i]};
        commits += stats->counts[i];
    }
    staleness.mean = commits == 0 ? NAN : (double)stats->total / (double)commits;
    EACH (node, &coord->membership, nodes)
        staleness.recomputed += node->heartbeat->server.recomputed;
    return staleness;
}

void staleness_clear(struct staleness_monitor *staleness)
{
    commit_log_clear(&staleness->log);
}

#include "common/proto/commit_log.h"

#include <stdlib.h>
#include <string.h>

#include "common/proto/control.h"
#include "common/util/xalloc.h"

/* Beyond this, a worker's last commit is forgotten, and may be reported to it as rejected. */
enum { MAX_LAST_COMMITS = 16384 };

void pending_batches_assign(struct pending_batches *to, const struct pending_batches *from)
{
    to->next = from->next;
    to->batches_count = 0;
    EACH (batch, from, batches)
        *APPEND(to, batches) = *batch;
}

void commit_log_clear(struct commit_log *commit_log)
{
    free(commit_log->pending_batches.batches);
    free(commit_log->latest);
    free(commit_log->last_commits);
    free(commit_log->staleness.counts);
    memset(commit_log, 0, sizeof *commit_log);
}

void commit_log_assign(struct commit_log *to, const struct commit_log *from)
{
    commit_log_clear(to);
    to->state = from->state;
    to->init_plan = from->init_plan;
    to->staleness.total = from->staleness.total;
    to->staleness.most = from->staleness.most;
    pending_batches_assign(&to->pending_batches, &from->pending_batches);
    EACH (commit, from, latest)
        *APPEND(to, latest) = *commit;
    EACH (commit, from, last_commits)
        *APPEND(to, last_commits) = *commit;
    EACH (count, &from->staleness, counts)
        *APPEND(&to->staleness, counts) = *count;
}

bool commit_log_may_commit(const struct commit_log *commit_log, uint64_t batch)
{
    const struct pending_batches *pending_batches = &commit_log->pending_batches;
    return batch < pending_batches->next
               ? pending_batches_include(pending_batches, batch)
               : batch - pending_batches->next + pending_batches->batches_count <=
                         MAX_PENDING_BATCHES &&
                     batch < MAX_BYTES;
}

static void remove_pending(struct pending_batches *pending_batches, uint64_t batch)
{
    for (; pending_batches->next <= batch; pending_batches->next++)
        *APPEND(pending_batches, batches) = pending_batches->next;
    uint32_t kept = 0;
    EACH (pending, pending_batches, batches)
        if (*pending != batch)
            pending_batches->batches[kept++] = *pending;
    pending_batches->batches_count = kept;
}

/* Records the commit as the last of its worker. */
static void set_last_commit(struct commit_log *commit_log, struct commit commit)
{
    struct request_id new = commit.request;
    EACH (last, commit_log, last_commits) {
        struct request_id old = last->request;
        if (!same_folder(old.origin, new.origin) || old.worker != new.worker)
            continue;
        /* A dead worker's push can arrive after that of its successor. */
        if (old.origin != new.origin || old.ticket < new.ticket)
            *last = commit;
        return;
    }
    if (commit_log->last_commits_count < MAX_LAST_COMMITS)
        *APPEND(commit_log, last_commits) = commit;
}

static void count_staleness(struct staleness_stats *staleness_stats, uint64_t staleness)
{
    uint32_t bucket = 0;
    while (bucket + 1 < STALENESS_BUCKETS && staleness > staleness_bucket_limit(bucket))
        bucket++;
    while (staleness_stats->counts_count <= bucket)
        *APPEND(staleness_stats, counts) = 0;
    staleness_stats->counts[bucket]++;
    staleness_stats->total += staleness;
    staleness_stats->most = max_u64(staleness_stats->most, staleness);
}

void commit_log_append(struct commit_log *commit_log, struct commit commit, uint32_t plan)
{
    commit_log->state = (struct state_version){commit_log->state.step + 1, plan};
    remove_pending(&commit_log->pending_batches, commit.batch);
    if (commit_log->latest_count >= COMMIT_WINDOW)
        memmove(commit_log->latest, commit_log->latest + 1,
                --commit_log->latest_count * sizeof *commit_log->latest);
    *APPEND(commit_log, latest) = commit;
    set_last_commit(commit_log, commit);
    count_staleness(&commit_log->staleness, commit.staleness);
}

const struct commit *commit_log_find_last(const struct commit_log *commit_log,
                                          struct request_id request)
{
    EACH (last, commit_log, last_commits)
        if (requests_equal(last->request, request))
            return last;
    return NULL;
}

static bool has_staged(const struct server_heartbeat *server, struct request_id request)
{
    EACH (staged, server, staged)
        if (requests_equal(*staged, request))
            return true;
    return false;
}

uint64_t commit_log_reached_by(const struct commit_log *commit_log,
                               const struct server_heartbeat *server, const struct lineage *lineage)
{
    struct state_version own = server->commit_log.state;
    if (server->commit_log.init_plan != commit_log->init_plan || !lineage_contains(lineage, own) ||
        own.step > commit_log->state.step ||
        commit_log->state.step - own.step > commit_log->latest_count)
        return 0;
    uint64_t behind = commit_log->state.step - own.step;
    for (uint64_t i = commit_log->latest_count - behind; i < commit_log->latest_count; i++)
        if (!has_staged(server, commit_log->latest[i].request))
            return 0;
    return server->held & (behind == 0 ? ALL_STRIPES : server->assigned);
}

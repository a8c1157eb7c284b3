#include "common/proto/ps.h"

#include "common/proto/control.h"

static const char *const pull_scope_names[] = {"changes", "values", "state", "all", NULL};
static const char *const rpc_kind_names[] = {
    "ready", "want",   "claim",  "release", "staged",   "heard", "saved",  "exit save", "open",
    "lease", "commit", "reject", "push",    "gradient", "pull",  "stripe", "pulled",    NULL};

#define SELF struct pending_batches
SCHEMA(pending_batches, PLAIN(next), LIST(batches, u64));
#undef SELF
#define SELF struct request_id
SCHEMA(request_id, HEX(origin), PLAIN(ticket), PLAIN(worker));
#undef SELF
#define SELF struct commit
SCHEMA(commit, STRUCT(request, request_id), PLAIN(batch), PLAIN(staleness));
#undef SELF
#define SELF struct staleness_stats
SCHEMA(staleness_stats, PLAIN(total), PLAIN(most), LIST(counts, u64));
#undef SELF
#define SELF struct commit_log
SCHEMA(commit_log, STRUCT(state, state_version), PLAIN(init_plan),
       STRUCT(pending_batches, pending_batches), LIST(latest, commit), LIST(last_commits, commit),
       STRUCT(staleness, staleness_stats));
#undef SELF
#define SELF struct server_heartbeat
SCHEMA(server_heartbeat, STRUCT(commit_log, commit_log), HEX(held), HEX(assigned),
       LIST(staged, request_id), PLAIN(open), PLAIN(recomputed));
#undef SELF
#define SELF struct servers_plan
SCHEMA(servers_plan, HEX(sequencer), STRUCT(spec, spec), STRUCT(commit_log, commit_log));
#undef SELF
#define SELF struct plan_shard
SCHEMA(plan_shard, STRUCT(primary, range), STRUCT(backup, range), HEX(held));
#undef SELF
#define SELF struct rpc
SCHEMA(rpc, ENUM(kind, rpc_kind_names), STRUCT(request, request_id), PLAIN(batch), PLAIN(step),
       PLAIN(since), PLAIN(staleness), PLAIN(size), PLAIN(index), ENUM(scope, pull_scope_names),
       PLAIN(idle), PLAIN(leaving), STRUCT(pending_batches, pending_batches),
       STRUCT(update, update));
#undef SELF
#define SELF struct want
SCHEMA(want, PLAIN(serial), PLAIN(idle), PLAIN(beyond_end));
#undef SELF
#define SELF struct push
SCHEMA(push, PLAIN(serial), STRUCT(update, update), PLAIN(loss), PLAIN(lr), PLAIN(epoch));
#undef SELF
#define SELF struct step_lease
SCHEMA(step_lease, PLAIN(serial), PLAIN(batch), STRUCT(passes, passes));
#undef SELF
#define SELF struct push_verdict
SCHEMA(push_verdict, PLAIN(serial), PLAIN(counted), PLAIN(staleness));
#undef SELF
#define SELF struct pulled
SCHEMA(pulled, PLAIN(whole), STRUCT(stripes, range));
#undef SELF
#define SELF struct whole_state
SCHEMA(whole_state, STRUCT(id, share_id), STRUCT(pending_batches, pending_batches));
#undef SELF

bool pending_batches_fit(const struct pending_batches *pending_batches, uint64_t commits)
{
    uint64_t least = 0;
    EACH (batch, pending_batches, batches) {
        if (*batch < least || *batch >= pending_batches->next)
            return false;
        least = *batch + 1;
    }
    return pending_batches->batches_count <= MAX_PENDING_BATCHES && commits <= MAX_BYTES &&
           pending_batches->next == commits + pending_batches->batches_count;
}

bool pending_batches_include(const struct pending_batches *pending_batches, uint64_t batch)
{
    EACH (pending, pending_batches, batches)
        if (*pending == batch)
            return true;
    return batch >= pending_batches->next;
}

uint64_t scope_size(const struct striping *striping, enum pull_scope scope)
{
    if (scope == SCOPE_ALL)
        return striping->size;
    return scope == SCOPE_STATE ? striping->row_versions : striping->counts;
}

#include "common/async.h"

#include "common/control.h"

static const char *const depth_names[] = {"changes", "values", "state", "all", NULL};
static const char *const errand_kind_names[] = {
    "ready", "want",   "claim",  "release", "staged",   "heard", "saved",  "parting", "open",
    "lease", "commit", "reject", "push",    "gradient", "pull",  "stripe", "pulled",  NULL};

#define SELF struct arrears
SCHEMA(arrears, PLAIN(next), LIST(batches, u64));
#undef SELF
#define SELF struct attempt
SCHEMA(attempt, HEX(origin), PLAIN(ticket), PLAIN(worker));
#undef SELF
#define SELF struct commit
SCHEMA(commit, STRUCT(attempt, attempt), PLAIN(batch), PLAIN(age));
#undef SELF
#define SELF struct ages
SCHEMA(ages, PLAIN(total), PLAIN(most), LIST(counts, u64));
#undef SELF
#define SELF struct book
SCHEMA(book, STRUCT(state, state_name), PLAIN(era), STRUCT(arrears, arrears), LIST(latest, commit),
       LIST(winners, commit), STRUCT(ages, ages));
#undef SELF
#define SELF struct server_report
SCHEMA(server_report, STRUCT(book, book), HEX(held), HEX(assigned), LIST(staged, attempt),
       PLAIN(open), PLAIN(recomputed));
#undef SELF
#define SELF struct serving
SCHEMA(serving, HEX(sequencer), STRUCT(spec, spec), STRUCT(book, book));
#undef SELF
#define SELF struct plan_shard
SCHEMA(plan_shard, STRUCT(primary, cover), STRUCT(backup, cover), HEX(held));
#undef SELF
#define SELF struct errand
SCHEMA(errand, ENUM(kind, errand_kind_names), STRUCT(attempt, attempt), PLAIN(batch), PLAIN(step),
       PLAIN(since), PLAIN(age), PLAIN(size), PLAIN(index), ENUM(depth, depth_names), PLAIN(idle),
       PLAIN(leaving), STRUCT(arrears, arrears), STRUCT(update, update));
#undef SELF
#define SELF struct want
SCHEMA(want, PLAIN(serial), PLAIN(idle));
#undef SELF
#define SELF struct push
SCHEMA(push, PLAIN(serial), STRUCT(update, update), PLAIN(loss), PLAIN(lr));
#undef SELF
#define SELF struct step_lease
SCHEMA(step_lease, PLAIN(serial), PLAIN(batch));
#undef SELF
#define SELF struct push_verdict
SCHEMA(push_verdict, PLAIN(serial), PLAIN(counted), PLAIN(age));
#undef SELF
#define SELF struct pulled
SCHEMA(pulled, PLAIN(whole), STRUCT(stripes, cover));
#undef SELF
#define SELF struct whole_state
SCHEMA(whole_state, STRUCT(id, share_id), STRUCT(arrears, arrears));
#undef SELF

bool arrears_fit(const struct arrears *arrears, uint64_t commits)
{
    uint64_t least = 0;
    EACH (batch, arrears, batches) {
        if (*batch < least || *batch >= arrears->next)
            return false;
        least = *batch + 1;
    }
    return arrears->batches_count <= MAX_ARREARS && commits <= MAX_BYTES &&
           arrears->next == commits + arrears->batches_count;
}

bool arrears_include(const struct arrears *arrears, uint64_t batch)
{
    EACH (owed, arrears, batches)
        if (*owed == batch)
            return true;
    return batch >= arrears->next;
}

uint64_t depth_size(const struct striping *striping, enum depth depth)
{
    if (depth == DEPTH_ALL)
        return striping->size;
    return depth == DEPTH_STATE ? striping->ages : striping->counts;
}

#include "common/status.h"

const char *const node_state_names[] = {"up", "draining", "down", "left", "excluded", NULL};
static const char *const mode_names[] = {"sync", "async", NULL};

#define SELF struct worker_status
SCHEMA(worker_status, PLAIN(name), ENUM(state, worker_state_names), PLAIN(pid), PLAIN(step),
       PLAIN(slots), PLAIN(commits), PLAIN(restarts), PLAIN(gpu), PLAIN(operation),
       PLAIN(waiting_for), MEASURE(waiting_seconds));
#undef SELF
#define SELF struct node_status
SCHEMA(node_status, PLAIN(name), ENUM(state, node_state_names), PLAIN(pid), PLAIN(checkpoint_pid),
       PLAIN(address), ENUM(sum, sum_kind_names), PLAIN(shard), PLAIN(backup), PLAIN(sequencer),
       LIST(workers, worker_status));
#undef SELF
#define SELF struct coordinator_status
SCHEMA(coordinator_status, PLAIN(pid));
#undef SELF
#define SELF struct checkpoint_status
SCHEMA(checkpoint_status, PLAIN(step));
#undef SELF
#define SELF struct staleness_bucket
SCHEMA(staleness_bucket, PLAIN(up_to), PLAIN(commits));
#undef SELF
#define SELF struct staleness
SCHEMA(staleness, PLAIN(bound), MEASURE(mean), PLAIN(most), PLAIN(recomputed),
       LIST(buckets, staleness_bucket));
#undef SELF
#define SELF struct status
SCHEMA(status, ENUM(state, job_state_names), PLAIN(reason), ENUM(mode, mode_names), PLAIN(step),
       PLAIN(total_steps), PLAIN(epoch), MEASURE(loss), MEASURE(lr), MEASURE(samples_per_second),
       MEASURE(seconds_left), STRUCT(staleness, staleness), PLAIN(plan),
       STRUCT(coordinator, coordinator_status), PLAIN(checkpoints),
       STRUCT(checkpoint, checkpoint_status), PLAIN(saving), PLAIN(checkpoint_problem),
       LIST(nodes, node_status));
#undef SELF
#define SELF struct event
SCHEMA(event, PLAIN(id), PLAIN(time), ENUM(kind, event_kind_names), PLAIN(step), PLAIN(node),
       PLAIN(worker), PLAIN(text), MEASURE(loss), MEASURE(lr));
#undef SELF

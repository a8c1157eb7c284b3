#include "common/status.h"

const char *const node_state_names[] = {"up", "draining", "down", "left", "excluded", NULL};
static const char *const mode_names[] = {"sync", "async", NULL};
const char *const bottleneck_kind_names[] = {"none",    "worker", "slots",  "link", "node",
                                             "network", "sum",    "spread", NULL};

#define SELF struct worker_status
SCHEMA(worker_status, PLAIN(name), ENUM(state, worker_state_names), PLAIN(pid), PLAIN(step),
       PLAIN(slots), PLAIN(commits), PLAIN(restarts), PLAIN(gpu), PLAIN(operation),
       PLAIN(waiting_for), MEASURE(operation_seconds), MEASURE(computing_seconds),
       MEASURE(waiting_seconds), MEASURE(busy), MEASURE(heartbeat_seconds));
#undef SELF
#define SELF struct node_status
SCHEMA(node_status, PLAIN(name), ENUM(state, node_state_names), PLAIN(pid), PLAIN(checkpoint_pid),
       PLAIN(address), ENUM(sum, sum_kind_names), PLAIN(shard), PLAIN(backup), PLAIN(sequencer),
       MEASURE(heartbeat_seconds), LIST(workers, worker_status));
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
#define SELF struct bottleneck
SCHEMA(bottleneck, ENUM(kind, bottleneck_kind_names), PLAIN(name), PLAIN(peer), PLAIN(text));
#undef SELF
#define SELF struct transfer_status
SCHEMA(transfer_status, ENUM(kind, download_kind_names), PLAIN(from), PLAIN(to), PLAIN(bytes),
       PLAIN(total_bytes), MEASURE(stalled_seconds), PLAIN(problem));
#undef SELF
#define SELF struct status
SCHEMA(status, ENUM(state, job_state_names), PLAIN(reason), ENUM(mode, mode_names), PLAIN(step),
       PLAIN(total_steps), PLAIN(epoch), MEASURE(loss), MEASURE(lr), MEASURE(samples_per_second),
       MEASURE(seconds_left), MEASURE(steps_per_second), MEASURE(goodput), MEASURE(seconds),
       MEASURE(lost_seconds), STRUCT(bottleneck, bottleneck), LIST(metrics, metric), PLAIN(faults),
       PLAIN(first_fault), STRUCT(staleness, staleness), PLAIN(plan),
       STRUCT(coordinator, coordinator_status), PLAIN(checkpoints),
       STRUCT(checkpoint, checkpoint_status), PLAIN(saving), PLAIN(checkpoint_problem),
       LIST(transfers, transfer_status), PLAIN(departed_nodes), LIST(nodes, node_status));
#undef SELF
#define SELF struct event
SCHEMA(event, PLAIN(id), PLAIN(time), ENUM(kind, event_kind_names), PLAIN(step), PLAIN(node),
       PLAIN(worker), PLAIN(text), MEASURE(loss), MEASURE(lr), PLAIN(cause), PLAIN(action),
       MEASURE(lost_seconds), PLAIN(lost_steps));
#undef SELF
#define SELF struct shift
SCHEMA(shift, PLAIN(time), PLAIN(worker), ENUM(state, worker_state_names));
#undef SELF
#define SELF struct history
SCHEMA(history, LIST(curves, curve), LIST(shifts, shift), LIST(events, event));
#undef SELF

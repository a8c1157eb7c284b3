#include "common/proto/status.h"

const char *const node_state_names[] = {"up", "draining", "down", "left", "excluded", NULL};
static const char *const mode_names[] = {"sync", "async", NULL};
const char *const bottleneck_kind_names[] = {"none",    "worker", "slots",  "link", "node",
                                             "network", "sum",    "spread", NULL};

#define SELF struct worker_status
SCHEMA(worker_status, PLAIN(name, "name"), ENUM(state, worker_state_names, "state"),
       PLAIN(pid, "pid"), PLAIN(step, "step"), PLAIN(slots, "slots"), PLAIN(commits, "commits"),
       PLAIN(restarts, "restarts"), PLAIN(gpu, "gpu"), PLAIN(operation, "operation"),
       PLAIN(waiting_for, "waiting_for"), MEASURE(operation_seconds, "operation_seconds"),
       MEASURE(computing_seconds, "computing_seconds"), MEASURE(waiting_seconds, "waiting_seconds"),
       MEASURE(busy, "busy"), MEASURE(heartbeat_seconds, "heartbeat_seconds"));
#undef SELF
#define SELF struct node_status
SCHEMA(node_status, PLAIN(name, "name"), ENUM(state, node_state_names, "state"), PLAIN(pid, "pid"),
       PLAIN(checkpoint_pid, "checkpoint_pid"), PLAIN(address, "address"),
       ENUM(sum, sum_kind_names, "sum"), PLAIN(shard, "shard"), PLAIN(backup, "backup"),
       PLAIN(sequencer, "sequencer"), MEASURE(heartbeat_seconds, "heartbeat_seconds"),
       LIST(workers, worker_status, "workers"));
#undef SELF
#define SELF struct coordinator_status
SCHEMA(coordinator_status, PLAIN(pid, "pid"));
#undef SELF
#define SELF struct checkpoint_status
SCHEMA(checkpoint_status, PLAIN(step, "step"));
#undef SELF
#define SELF struct staleness_bucket
SCHEMA(staleness_bucket, PLAIN(up_to, "up_to"), PLAIN(commits, "commits"));
#undef SELF
#define SELF struct staleness
SCHEMA(staleness, PLAIN(bound, "bound"), MEASURE(mean, "mean"), PLAIN(most, "most"),
       PLAIN(recomputed, "recomputed"), LIST(buckets, staleness_bucket, "buckets"));
#undef SELF
#define SELF struct bottleneck
SCHEMA(bottleneck, ENUM(kind, bottleneck_kind_names, "kind"), PLAIN(name, "name"),
       PLAIN(peer, "peer"), PLAIN(text, "text"));
#undef SELF
#define SELF struct transfer_status
SCHEMA(transfer_status, ENUM(kind, download_kind_names, "kind"), PLAIN(from, "from"),
       PLAIN(to, "to"), PLAIN(bytes, "bytes"), PLAIN(total_bytes, "total_bytes"),
       MEASURE(stalled_seconds, "stalled_seconds"), PLAIN(problem, "problem"));
#undef SELF
#define SELF struct status
SCHEMA(status, ENUM(state, job_state_names, "state"), PLAIN(reason, "reason"),
       ENUM(mode, mode_names, "mode"), PLAIN(step, "step"), PLAIN(total_steps, "total_steps"),
       PLAIN(epoch, "epoch"), MEASURE(loss, "loss"), MEASURE(lr, "lr"),
       MEASURE(samples_per_second, "samples_per_second"), MEASURE(seconds_left, "seconds_left"),
       MEASURE(steps_per_second, "steps_per_second"), MEASURE(goodput, "goodput"),
       MEASURE(seconds, "seconds"), MEASURE(lost_seconds, "lost_seconds"),
       STRUCT(bottleneck, bottleneck, "bottleneck"), LIST(metrics, metric, "metrics"),
       PLAIN(faults, "faults"), PLAIN(first_fault, "first_fault"),
       STRUCT(staleness, staleness, "staleness"), PLAIN(plan, "plan"),
       STRUCT(coordinator, coordinator_status, "coordinator"), PLAIN(checkpoints, "checkpoints"),
       STRUCT(checkpoint, checkpoint_status, "checkpoint"), PLAIN(saving, "saving"),
       PLAIN(checkpoint_problem, "checkpoint_problem"),
       LIST(transfers, transfer_status, "transfers"), PLAIN(departed_nodes, "departed_nodes"),
       LIST(nodes, node_status, "nodes"));
#undef SELF
#define SELF struct event
SCHEMA(event, PLAIN(id, "id"), PLAIN(time, "time"), ENUM(kind, event_kind_names, "kind"),
       PLAIN(step, "step"), PLAIN(node, "node"), PLAIN(worker, "worker"), PLAIN(text, "text"),
       MEASURE(loss, "loss"), MEASURE(lr, "lr"), PLAIN(cause, "cause"), PLAIN(action, "action"),
       MEASURE(lost_seconds, "lost_seconds"), PLAIN(lost_steps, "lost_steps"));
#undef SELF
#define SELF struct state_change
SCHEMA(state_change, PLAIN(time, "time"), PLAIN(worker, "worker"),
       ENUM(state, worker_state_names, "state"));
#undef SELF
#define SELF struct history
SCHEMA(history, LIST(series_list, time_series), LIST(state_changes, state_change),
       LIST(events, event));
#undef SELF

#include "common/status.h"

const char *const node_state_names[] = {"up", "draining", "down", "left", "excluded", NULL};

#define SELF struct worker_status
SCHEMA(worker_status, PLAIN(name), ENUM(state, worker_state_names), PLAIN(pid), PLAIN(step),
       PLAIN(slots), PLAIN(restarts));
#undef SELF
#define SELF struct node_status
SCHEMA(node_status, PLAIN(name), ENUM(state, node_state_names), PLAIN(pid), PLAIN(checkpoint_pid),
       PLAIN(address), LIST(workers, worker_status));
#undef SELF
#define SELF struct coordinator_status
SCHEMA(coordinator_status, PLAIN(pid));
#undef SELF
#define SELF struct checkpoint_status
SCHEMA(checkpoint_status, PLAIN(step));
#undef SELF
#define SELF struct status
SCHEMA(status, ENUM(state, job_state_names), PLAIN(reason), PLAIN(step), PLAIN(total_steps),
       PLAIN(epoch), MEASURE(loss), MEASURE(lr), MEASURE(samples_per_second), MEASURE(seconds_left),
       PLAIN(plan), STRUCT(coordinator, coordinator_status), PLAIN(checkpoints),
       STRUCT(checkpoint, checkpoint_status), PLAIN(saving), PLAIN(checkpoint_problem),
       LIST(nodes, node_status));
#undef SELF
#define SELF struct event
SCHEMA(event, PLAIN(id), PLAIN(time), ENUM(kind, event_kind_names), PLAIN(step), PLAIN(node),
       PLAIN(worker), PLAIN(text));
#undef SELF

#include "common/proto/control.h"

#include <ctype.h>
#include <string.h>

const char *const job_state_names[] = {"waiting", "running", "finished", "stopped", "failed", NULL};
const char *const worker_state_names[] = {"starting", "training", "following",
                                          "left",     "dead",     NULL};
const char *const event_kind_names[] = {
    [EVENT_JOB_STARTED] = "job_started",
    [EVENT_JOB_RESUMED] = "job_resumed",
    [EVENT_JOB_STOPPING] = "job_stopping",
    [EVENT_JOB_FINISHED] = "job_finished",
    [EVENT_JOB_STOPPED] = "job_stopped",
    [EVENT_JOB_FAILED] = "job_failed",
    [EVENT_PLAN] = "plan",
    [EVENT_STATE_LOST] = "state_lost",
    [EVENT_COORDINATOR_RESTARTED] = "coordinator_restarted",
    [EVENT_NODE_JOINED] = "node_joined",
    [EVENT_NODE_LOST] = "node_lost",
    [EVENT_NODE_LEFT] = "node_left",
    [EVENT_WORKER_DIED] = "worker_died",
    [EVENT_WORKER_LEFT] = "worker_left",
    [EVENT_WORKER_REFUSED] = "worker_refused",
    [EVENT_WORKER_JOINED] = "worker_joined",
    [EVENT_SLOTS_MOVED] = "slots_moved",
    [EVENT_CHECKPOINT] = "checkpoint",
    [EVENT_CHECKPOINT_PROBLEM] = "checkpoint_problem",
    [EVENT_WORKER_BENCHED] = "worker_benched",
    [EVENT_NODE_EXCLUDED] = "node_excluded",
    [EVENT_NODE_REFUSED] = "node_refused",
    [EVENT_GRADIENT_NOT_FINITE] = "gradient_not_finite",
    [EVENT_REPLICA_DRIFT] = "replica_drift",
    [EVENT_WARNING] = "warning",
    [EVENT_CHECKPOINT_REPAIRED] = "checkpoint_repaired",
    [EVENT_NCCL_READY] = "nccl_ready",
    [EVENT_NCCL_FAILED] = "nccl_failed",
    [EVENT_WORKERS_RESTARTED] = "workers_restarted",
    [EVENT_SHARDS_MOVED] = "shards_moved",
    [EVENT_PROGRESS] = "progress",
    [EVENT_FAULT] = "fault",
    [EVENT_SLOTS_BALANCED] = "slots_balanced",
    [EVENT_CHANGES_ACCEPTED] = "changes_accepted",
    NULL,
};
const char *const sum_kind_names[] = {"shared memory", "one GPU", "NCCL", NULL};

const char *const download_kind_names[] = {"state", "checkpoint", NULL};

#define SELF struct range
SCHEMA(range, PLAIN(begin), PLAIN(end));
#undef SELF
#define SELF struct region
SCHEMA(region, PLAIN(size), ENUM(dtype, dtype_names), ENUM(op, reduce_op_names));
#undef SELF
#define SELF struct table
SCHEMA(table, LIST(regions, region), PLAIN(has_rows), PLAIN(roundable_bytes));
#undef SELF
#define SELF struct progress
SCHEMA(progress, STRUCT(state, state_version), MEASURE(loss), MEASURE(lr), PLAIN(slot_ns),
       PLAIN(cold), PLAIN(epoch), PLAIN(seeks), PLAIN(ahead), PLAIN(is_unmerged));
#undef SELF
#define SELF struct ranking
SCHEMA(ranking, STRUCT(ranks, range), PLAIN(world_size), PLAIN(late), PLAIN(has_streams));
#undef SELF
#define SELF struct generation_facts
SCHEMA(generation_facts, PLAIN(number), PLAIN(failures), PLAIN(fixed), PLAIN(over), PLAIN(broken));
#undef SELF
#define SELF struct first_failure
SCHEMA(first_failure, PLAIN(text), PLAIN(age_ms), PLAIN(external), PLAIN(final), PLAIN(follows));
#undef SELF
#define SELF struct rank_table_node
SCHEMA(rank_table_node, PLAIN(name), PLAIN(address), HEX(incarnation), STRUCT(ranks, range));
#undef SELF
#define SELF struct rank_table
SCHEMA(rank_table, PLAIN(generation), PLAIN(world_size), PLAIN(master_port),
       LIST(nodes, rank_table_node));
#undef SELF
#define SELF struct group_wait
SCHEMA(group_wait, PLAIN(operation), PLAIN(awaited), PLAIN(ms));
#undef SELF
#define SELF struct position
SCHEMA(position, PLAIN(in_step), PLAIN(in_slot), PLAIN(step), STRUCT(slots, range));
#undef SELF
#define SELF struct liveness
SCHEMA(liveness, PLAIN(away), PLAIN(resting), PLAIN(retiring), PLAIN(departing), PLAIN(dry),
       PLAIN(awaited), PLAIN(has_grace), PLAIN(reducing), PLAIN(quiet_ms), PLAIN(done_ms),
       PLAIN(pace_ms), PLAIN(slot_ns));
#undef SELF
#define SELF struct silent_peer
SCHEMA(silent_peer, HEX(incarnation), PLAIN(silent_ms));
#undef SELF
#define SELF struct node_event
SCHEMA(node_event, PLAIN(number), ENUM(kind, event_kind_names), PLAIN(worker), PLAIN(text),
       STRUCT(blamed, position), PLAIN(error), PLAIN(cause));
#undef SELF
#define SELF struct startup_error
SCHEMA(startup_error, HEX(digest), STRUCT(where, position));
#undef SELF
#define SELF struct stream_end
SCHEMA(stream_end, PLAIN(is_reached), STRUCT(at, state_version));
#undef SELF
#define SELF struct worker_heartbeat
SCHEMA(worker_heartbeat, PLAIN(start), PLAIN(pid), PLAIN(restarts), PLAIN(on_gpu), PLAIN(gpu),
       ENUM(state, worker_state_names), PLAIN(gone), PLAIN(admitted), PLAIN(ready), PLAIN(led),
       PLAIN(attached), STRUCT(liveness, liveness), PLAIN(securing), PLAIN(owes_fingerprint),
       STRUCT(withheld, state_version), PLAIN(awaits_servers), STRUCT(holds, state_version),
       STRUCT(applied, state_version), PLAIN(step), PLAIN(length), STRUCT(stream_end, stream_end),
       PLAIN(seeks), PLAIN(thaws), PLAIN(commits), PLAIN(has_failed), PLAIN(failed_in),
       PLAIN(error), PLAIN(late_error), PLAIN(must_finish), STRUCT(startup_error, startup_error),
       STRUCT(wait, group_wait), STRUCT(workload, workload), STRUCT(local, local_progress),
       PLAIN(needs_snapshot));
#undef SELF
#define SELF struct download
SCHEMA(download, ENUM(kind, download_kind_names), HEX(from), PLAIN(received), PLAIN(size),
       PLAIN(stalled_ms), PLAIN(problem));
#undef SELF
#define SELF struct logged
SCHEMA(logged, STRUCT(version, state_version), PLAIN(parent_step));
#undef SELF
#define SELF struct heartbeat
SCHEMA(heartbeat, PLAIN(number), PLAIN(name), PLAIN(address), HEX(token), PLAIN(pid),
       PLAIN(checkpoint_pid), PLAIN(fenced), PLAIN(plan), ENUM(outcome, job_state_names),
       PLAIN(reason), PLAIN(head), STRUCT(progress, progress), PLAIN(wants_stop), PLAIN(stop_at),
       PLAIN(stop_is_final), PLAIN(failure), PLAIN(draining), PLAIN(exiting), PLAIN(deaf),
       ENUM(sum, sum_kind_names), STRUCT(ranking, ranking), STRUCT(generation, generation_facts),
       STRUCT(first_failure, first_failure), PLAIN(idle), PLAIN(grouped), HEX(rank_table),
       PLAIN(master_port), LIST(silent_peers, silent_peer), LIST(workers, worker_heartbeat),
       LIST(logged, logged), LIST(storages, inventory), HEX(writer_choice), PLAIN(skipped_save),
       PLAIN(lagged_save), LIST(node_events, node_event), STRUCT(server, server_heartbeat),
       PLAIN(head_age_ms), PLAIN(clock_ms), STRUCT(metric_batch, metric_batch),
       STRUCT(traffic, traffic), LIST(downloads, download), PLAIN(round_trip_ms), PLAIN(saver_step),
       LIST(fingerprints, fingerprint), PLAIN(save_problem),
       ENUM(shared_dir_visibility, shared_dir_visibility_names), HEX(mark_token),
       PLAIN(mark_age_ms));
#undef SELF
#define SELF struct job_beginning
SCHEMA(job_beginning, STRUCT(first_start, first_start), PLAIN(is_fixed), PLAIN(has_begun));
#undef SELF
#define SELF struct heartbeat_reply
SCHEMA(heartbeat_reply, PLAIN(answers), PLAIN(fence), HEX(spec_digest), PLAIN(events_acked),
       PLAIN(metrics_acked), PLAIN(max_restarts), PLAIN(threads), STRUCT(ranking, ranking),
       STRUCT(generation, generation_facts), STRUCT(rank_table, rank_table), PLAIN(patience_ms),
       PLAIN(hang_timeout_ms), PLAIN(async), PLAIN(may_merge), PLAIN(wire_bf16), PLAIN(nccl_bf16),
       PLAIN(staleness), STRUCT(keep, keep), LIST(copy_tasks, copy_task), PLAIN(shared_dir),
       PLAIN(bucket), HEX(writer_choice), HEX(verification), PLAIN(is_verifying), PLAIN(drain),
       PLAIN(dismissed), PLAIN(name_taken), PLAIN(full), PLAIN(head), HEX(archive),
       PLAIN(saver_step), HEX(rejected_job_id), HEX(coordinator), PLAIN(resumed_from),
       STRUCT(mark, shared_dir_mark), PLAIN(has_settings), PLAIN(led_elsewhere),
       PLAIN(save_is_near), STRUCT(origin, origin), STRUCT(beginning, job_beginning),
       PLAIN(silence_ms), PLAIN(cannot_store), PLAIN(local_steps), PLAIN(holders_ready));
#undef SELF
#define SELF struct refusal
SCHEMA(refusal, HEX(digest), PLAIN(reason));
#undef SELF
#define SELF struct plan_worker
SCHEMA(plan_worker, PLAIN(start), STRUCT(slots, range), PLAIN(share), PLAIN(init_source),
       PLAIN(leader), PLAIN(benched), PLAIN(released), PLAIN(reloads), PLAIN(given_up));
#undef SELF
#define SELF struct plan_node
SCHEMA(plan_node, PLAIN(name), PLAIN(address), HEX(incarnation), HEX(token), PLAIN(owner),
       PLAIN(has_state), PLAIN(excluded), LIST(workers, plan_worker), STRUCT(shard, plan_shard));
#undef SELF
#define SELF struct source_share
SCHEMA(source_share, STRUCT(file, share_file), HEX(holder), PLAIN(is_in_bucket));
#undef SELF
#define SELF struct source
SCHEMA(source, STRUCT(id, save_id), LIST(shares, source_share));
#undef SELF
#define SELF struct recheck
SCHEMA(recheck, PLAIN(compare_at), PLAIN(watch_until), STRUCT(focus, range));
#undef SELF
#define SELF struct plan
SCHEMA(plan, PLAIN(number), STRUCT(base, state_version), STRUCT(lineage, lineage),
       STRUCT(source, source), HEX(run_id), PLAIN(stop_at), PLAIN(save_at), PLAIN(save_every),
       PLAIN(slots), PLAIN(shares), PLAIN(exact), PLAIN(stopping), PLAIN(accepts_changes),
       PLAIN(asked_stop_at), PLAIN(stop_is_final), STRUCT(table, table), LIST(nodes, plan_node),
       ENUM(outcome, job_state_names), PLAIN(reason), STRUCT(servers_plan, servers_plan),
       STRUCT(recheck, recheck), PLAIN(holders), STRUCT(passes, passes), PLAIN(thawed),
       STRUCT(local, local_plan));
#undef SELF

bool node_name_is_valid(const char *name)
{
    for (const char *at = name; *at != '\0'; at++)
        if (!isalnum((unsigned char)*at) && (at == name || strchr("._-", *at) == NULL))
            return false;
    return name[0] != '\0' && strlen(name) <= MAX_NODE_NAME;
}

struct range plan_node_slots(const struct plan_node *node)
{
    struct range slots = {0};
    EACH (worker, node, workers) {
        if (range_length(worker->slots) == 0)
            continue;
        if (range_length(slots) == 0)
            slots.begin = worker->slots.begin;
        slots.end = worker->slots.end;
    }
    return slots;
}

const struct plan_node *plan_find_node(const struct plan *plan, uint64_t incarnation)
{
    EACH (node, plan, nodes)
        if (node->incarnation == incarnation)
            return node;
    return NULL;
}

static bool servers_plan_is_valid(const struct plan *plan)
{
    const struct servers_plan *servers_plan = &plan->servers_plan;
    const struct plan_node *sequencer = plan_find_node(plan, servers_plan->sequencer);
    struct error error;
    uint32_t next = 0;
    EACH (node, plan, nodes) {
        const struct plan_shard *shard = &node->shard;
        if (shard->primary.end > STRIPES || shard->backup.end > STRIPES ||
            (stripes_in(shard->primary) & stripes_in(shard->backup)) != 0 ||
            (node->excluded && shard_stripes(shard) != 0) ||
            (range_length(shard->primary) > 0 && shard->primary.begin != next))
            return false;
        next += range_length(shard->primary);
    }
    return next == STRIPES && sequencer != NULL && shard_stripes(&sequencer->shard) != 0 &&
           spec_check(&servers_plan->spec, &error) && servers_plan->spec.async &&
           versions_equal(servers_plan->commit_log.state, plan->base) &&
           pending_batches_fit(&servers_plan->commit_log.pending_batches, plan->base.step);
}

bool plan_is_valid(const struct plan *plan)
{
    uint32_t next = 0;
    EACH (node, plan, nodes) {
        EACH (worker, node, workers) {
            if (range_length(worker->slots) == 0)
                continue;
            if (worker->slots.begin != next || !node->owner || node->excluded)
                return false;
            next = worker->slots.end;
        }
    }
    return (next == 0 || next == plan->slots) && plan->slots <= MAX_SLOTS &&
           plan->nodes_count <= MAX_NODES && plan->shares <= MAX_SHARES &&
           plan->source.shares_count <= MAX_SHARES && table_is_valid(&plan->table) &&
           local_plan_is_valid(&plan->local) &&
           (!plan_has_servers(plan) || servers_plan_is_valid(plan));
}

enum log_level event_level(enum event_kind kind)
{
    switch (kind) {
    case EVENT_JOB_FAILED:
        return LEVEL_ERROR;
    case EVENT_STATE_LOST:
    case EVENT_COORDINATOR_RESTARTED:
    case EVENT_NODE_LOST:
    case EVENT_NODE_EXCLUDED:
    case EVENT_NODE_REFUSED:
    case EVENT_WORKER_DIED:
    case EVENT_WORKER_REFUSED:
    case EVENT_WORKER_BENCHED:
    case EVENT_WORKERS_RESTARTED:
    case EVENT_CHECKPOINT_PROBLEM:
    case EVENT_GRADIENT_NOT_FINITE:
    case EVENT_REPLICA_DRIFT:
    case EVENT_NCCL_FAILED:
    case EVENT_FAULT:
    case EVENT_WARNING:
        return LEVEL_WARNING;
    default:
        return LEVEL_INFO;
    }
}

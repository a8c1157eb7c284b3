#include "common/control.h"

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
    "slots_balanced",
    NULL,
};
const char *const sum_kind_names[] = {"shared memory", "one GPU", "NCCL", NULL};

const char *const download_kind_names[] = {"state", "checkpoint", NULL};

#define SELF struct cover
SCHEMA(cover, PLAIN(begin), PLAIN(end));
#undef SELF
#define SELF struct lane
SCHEMA(lane, PLAIN(size), ENUM(dtype, dtype_names), ENUM(op, reduce_op_names));
#undef SELF
#define SELF struct table
SCHEMA(table, LIST(lanes, lane), PLAIN(has_rows), PLAIN(coarse));
#undef SELF
#define SELF struct progress
SCHEMA(progress, STRUCT(state, state_name), MEASURE(loss), MEASURE(lr), PLAIN(slot_us),
       PLAIN(cold));
#undef SELF
#define SELF struct ranking
SCHEMA(ranking, STRUCT(ranks, cover), PLAIN(world_size));
#undef SELF
#define SELF struct round_facts
SCHEMA(round_facts, PLAIN(number), PLAIN(failures), PLAIN(fixed), PLAIN(over), PLAIN(broken));
#undef SELF
#define SELF struct casualty
SCHEMA(casualty, PLAIN(text), PLAIN(age_ms), PLAIN(excused), PLAIN(final), PLAIN(follows));
#undef SELF
#define SELF struct roll_node
SCHEMA(roll_node, PLAIN(name), PLAIN(address), HEX(incarnation), STRUCT(ranks, cover));
#undef SELF
#define SELF struct roll
SCHEMA(roll, PLAIN(round), PLAIN(world_size), PLAIN(master_port), LIST(nodes, roll_node));
#undef SELF
#define SELF struct group_wait
SCHEMA(group_wait, PLAIN(operation), PLAIN(awaited), PLAIN(ms));
#undef SELF
#define SELF struct whereabouts
SCHEMA(whereabouts, PLAIN(in_step), PLAIN(in_slot), PLAIN(step), PLAIN(slot));
#undef SELF
#define SELF struct attendance
SCHEMA(attendance, PLAIN(away), PLAIN(resting), PLAIN(retiring), PLAIN(departing), PLAIN(dry),
       PLAIN(awaited), PLAIN(excused), PLAIN(reducing), PLAIN(quiet_ms), PLAIN(done_ms),
       PLAIN(pace_ms), PLAIN(slot_us));
#undef SELF
#define SELF struct silent_peer
SCHEMA(silent_peer, HEX(incarnation), PLAIN(silent_ms));
#undef SELF
#define SELF struct note
SCHEMA(note, PLAIN(number), ENUM(kind, event_kind_names), PLAIN(worker), PLAIN(text),
       STRUCT(blamed, whereabouts), PLAIN(error), PLAIN(cause));
#undef SELF
#define SELF struct worker_report
SCHEMA(worker_report, PLAIN(start), PLAIN(pid), PLAIN(restarts), PLAIN(gpu),
       ENUM(state, worker_state_names), PLAIN(gone), PLAIN(admitted), PLAIN(ready), PLAIN(led),
       PLAIN(attached), STRUCT(attendance, attendance), PLAIN(securing), PLAIN(owes_fingerprint),
       STRUCT(withheld, state_name), PLAIN(awaits_servers), STRUCT(holds, state_name),
       STRUCT(applied, state_name), PLAIN(step), PLAIN(commits), PLAIN(failed_in), PLAIN(error),
       PLAIN(late_error), STRUCT(wait, group_wait), STRUCT(workload, workload));
#undef SELF
#define SELF struct download
SCHEMA(download, ENUM(kind, download_kind_names), HEX(from), PLAIN(received), PLAIN(size),
       PLAIN(stalled_ms), PLAIN(problem));
#undef SELF
#define SELF struct report
SCHEMA(report, PLAIN(number), PLAIN(name), PLAIN(address), HEX(token), PLAIN(pid),
       PLAIN(checkpoint_pid), PLAIN(frozen), PLAIN(plan), ENUM(outcome, job_state_names),
       PLAIN(reason), PLAIN(head), STRUCT(progress, progress), PLAIN(wants_stop), PLAIN(stop_at),
       PLAIN(draining), PLAIN(exiting), PLAIN(deaf), ENUM(sum, sum_kind_names),
       STRUCT(ranking, ranking), STRUCT(round, round_facts), STRUCT(casualty, casualty),
       PLAIN(idle), PLAIN(grouped), HEX(roll), PLAIN(master_port), LIST(silent_peers, silent_peer),
       LIST(workers, worker_report), LIST(log, state_name), LIST(depots, inventory),
       PLAIN(skipped_save), PLAIN(lagged_save), LIST(notes, note), STRUCT(server, server_report),
       PLAIN(head_age_ms), PLAIN(clock_ms), STRUCT(readings, readings), STRUCT(traffic, traffic),
       LIST(downloads, download), PLAIN(round_trip_ms), PLAIN(saver_step),
       LIST(fingerprints, fingerprint), PLAIN(save_problem), ENUM(volume_sight, volume_sight_names),
       HEX(mark_token), PLAIN(mark_age_ms));
#undef SELF
#define SELF struct guide
SCHEMA(guide, PLAIN(answers), PLAIN(freeze), HEX(spec_digest), PLAIN(notes_taken),
       PLAIN(readings_taken), PLAIN(max_restarts), PLAIN(threads), STRUCT(ranking, ranking),
       STRUCT(round, round_facts), STRUCT(roll, roll), PLAIN(patience_ms), PLAIN(hang_timeout_ms),
       PLAIN(async), PLAIN(rounds), PLAIN(staleness), STRUCT(keep, keep), LIST(chores, chore),
       PLAIN(volume), HEX(volume_term), HEX(verification), PLAIN(drain), PLAIN(dismissed),
       PLAIN(name_taken), PLAIN(full), PLAIN(head), HEX(archive), PLAIN(saver_step),
       HEX(other_job_than), HEX(coordinator), PLAIN(resumed_from), STRUCT(mark, volume_mark));
#undef SELF
#define SELF struct refusal
SCHEMA(refusal, HEX(spec_digest), PLAIN(reason));
#undef SELF
#define SELF struct plan_worker
SCHEMA(plan_worker, PLAIN(start), STRUCT(slots, cover), PLAIN(share), PLAIN(founder), PLAIN(leader),
       PLAIN(benched), PLAIN(released), PLAIN(reloads), PLAIN(given_up));
#undef SELF
#define SELF struct plan_node
SCHEMA(plan_node, PLAIN(name), PLAIN(address), HEX(incarnation), HEX(token), PLAIN(owner),
       PLAIN(has_state), PLAIN(excluded), LIST(workers, plan_worker), STRUCT(shard, plan_shard));
#undef SELF
#define SELF struct source_share
SCHEMA(source_share, STRUCT(file, share_file), HEX(holder));
#undef SELF
#define SELF struct source
SCHEMA(source, STRUCT(id, save_id), LIST(shares, source_share));
#undef SELF
#define SELF struct retrial
SCHEMA(retrial, PLAIN(compare_at), PLAIN(watch_until), STRUCT(focus, cover));
#undef SELF
#define SELF struct plan
SCHEMA(plan, PLAIN(number), STRUCT(base, state_name), STRUCT(lineage, lineage),
       STRUCT(source, source), HEX(series), PLAIN(stop_at), PLAIN(save_at), PLAIN(save_every),
       PLAIN(slots), PLAIN(shares), PLAIN(exact), PLAIN(stopping), PLAIN(asked_stop_at),
       STRUCT(table, table), LIST(nodes, plan_node), ENUM(outcome, job_state_names), PLAIN(reason),
       STRUCT(serving, serving), STRUCT(retrial, retrial), PLAIN(holders));
#undef SELF

bool node_name_is_valid(const char *name)
{
    for (const char *at = name; *at != '\0'; at++)
        if (!isalnum((unsigned char)*at) && (at == name || strchr("._-", *at) == NULL))
            return false;
    return name[0] != '\0' && strlen(name) <= MAX_NODE_NAME;
}

struct cover plan_node_slots(const struct plan_node *node)
{
    struct cover slots = {0};
    EACH (worker, node, workers) {
        if (cover_length(worker->slots) == 0)
            continue;
        if (cover_length(slots) == 0)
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

static bool serving_is_valid(const struct plan *plan)
{
    const struct serving *serving = &plan->serving;
    const struct plan_node *sequencer = plan_find_node(plan, serving->sequencer);
    struct error error;
    uint32_t next = 0;
    EACH (node, plan, nodes) {
        const struct plan_shard *shard = &node->shard;
        if (shard->primary.end > STRIPES || shard->backup.end > STRIPES ||
            (stripes_in(shard->primary) & stripes_in(shard->backup)) != 0 ||
            (node->excluded && shard_stripes(shard) != 0) ||
            (cover_length(shard->primary) > 0 && shard->primary.begin != next))
            return false;
        next += cover_length(shard->primary);
    }
    return next == STRIPES && sequencer != NULL && shard_stripes(&sequencer->shard) != 0 &&
           spec_check(&serving->spec, &error) && serving->spec.async &&
           names_equal(serving->book.state, plan->base) &&
           arrears_fit(&serving->book.arrears, plan->base.step);
}

bool plan_is_valid(const struct plan *plan)
{
    uint32_t next = 0;
    EACH (node, plan, nodes) {
        EACH (worker, node, workers) {
            if (cover_length(worker->slots) == 0)
                continue;
            if (worker->slots.begin != next || !node->owner || node->excluded)
                return false;
            next = worker->slots.end;
        }
    }
    return (next == 0 || next == plan->slots) && plan->slots <= MAX_SLOTS &&
           plan->nodes_count <= MAX_NODES && plan->shares <= MAX_SHARES &&
           plan->source.shares_count <= MAX_SHARES && table_is_valid(&plan->table) &&
           (!plan_has_servers(plan) || serving_is_valid(plan));
}

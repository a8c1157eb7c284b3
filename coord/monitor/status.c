/* The status: how far the job is, how fast it goes, and what it is waiting for. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/proto/commit_log.h"
#include "common/util/xalloc.h"
#include "coord/core.h"

enum { SAMPLE_MS = 250, GROUP_STALL_MS = 5000 };

/* The history gets the loss and the rate at most so often in a job, and in time. */
enum { PROGRESS_EVENTS = 100, PROGRESS_MS = 1000, OPEN_ENDED_PROGRESS_MS = 60000 };

static void tell_progress(struct coord *coord)
{
    const struct progress *progress = &coord->progress;
    uint64_t total = coord->record.spec.total_steps;
    bool due = total == OPEN_ENDED
                   ? coord->now_ms >= coord->progress_told_ms + OPEN_ENDED_PROGRESS_MS
                   : coord->now_ms >= coord->progress_told_ms + PROGRESS_MS &&
                         progress->state.step >= coord->progress_told + total / PROGRESS_EVENTS;
    /* A state that has only been loaded has no loss. */
    bool is_loaded = isnan(progress->loss) && progress->state.step == coord->current.plan.base.step;
    if (is_loaded || isnan(progress->lr) ||
        !(due || coord->progress_told == 0 || progress->state.step == total))
        return;
    coord->progress_told = progress->state.step;
    coord->progress_told_ms = coord->now_ms;
    coord_event(coord, EVENT_PROGRESS, NULL, NULL, "loss %.4g, at a learning rate of %g",
                progress->loss, progress->lr);
}

static void keep_staleness(struct coord *coord, const struct commit_log *commit_log)
{
    if (commit_log->init_plan > coord->staleness_log.init_plan ||
        (commit_log->init_plan == coord->staleness_log.init_plan &&
         commit_log->state.step > coord->staleness_log.state.step))
        commit_log_assign(&coord->staleness_log,
                          &(struct commit_log){commit_log->state, commit_log->init_plan,
                                               .staleness = commit_log->staleness});
}

void progress_on_heartbeat(struct coord *coord, const struct node *node)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    if (heartbeat->plan == 0 || heartbeat->plan != last_plan_with_base(coord))
        return;
    bool head_moves = heartbeat->head > coord->head;
    coord->head = max_u64(coord->head, heartbeat->head);
    keep_staleness(coord, &heartbeat->server.commit_log);
    if (heartbeat->progress.state.step > coord->progress.state.step) {
        coord->progress = heartbeat->progress;
        tell_progress(coord);
    }
    if (!head_moves)
        return;
    goodput_on_step(coord, node);
    coord->head_moved_ms = coord->now_ms;
    uint32_t *count = &coord->samples_count;
    if (*count > 0 && coord->now_ms - coord->samples[*count - 1].at_ms < SAMPLE_MS)
        return;
    if (*count == RATE_SAMPLES)
        memmove(coord->samples, coord->samples + 1, --*count * sizeof *coord->samples);
    coord->samples[(*count)++] = (struct rate_sample){coord->now_ms, coord->head};
}

void progress_on_plan(struct coord *coord)
{
    const struct plan *plan = &coord->next.plan;
    if (plan->base.plan == 0 && (job_has_ended(plan->outcome) || !coord->started))
        return;
    if (plan->base.step + 1 < coord->head || plan->source.shares_count > 0) {
        coord->samples_count = 0;
        coord->progress.state.step = min_u64(coord->progress.state.step, plan->base.step);
    }
    coord->head = plan->base.step;
    coord->head_moved_ms = coord->now_ms;
    if (coord->samples_count == 0)
        coord->samples[coord->samples_count++] = (struct rate_sample){coord->now_ms, coord->head};
}

/* Whether the current step has taken much longer than those before it. */
static bool is_stalled(const struct coord *coord)
{
    const struct rate_sample *oldest = &coord->samples[0];
    uint64_t usual_ms = 0;
    if (coord->samples_count > 0 && coord->head > oldest->step)
        usual_ms = (coord->head_moved_ms - oldest->at_ms) / (coord->head - oldest->step);
    return coord->now_ms - coord->head_moved_ms > STALL_MS + 2 * usual_ms;
}

static void fill_rates(const struct coord *coord, struct status *status)
{
    const struct spec *spec = &coord->record.spec;
    const struct rate_sample *oldest = &coord->samples[0];
    if (status->state != JOB_RUNNING || coord->samples_count == 0 || coord->head <= oldest->step ||
        coord->head_moved_ms <= oldest->at_ms || is_stalled(coord))
        return;
    double seconds = (double)(coord->head_moved_ms - oldest->at_ms) / 1000;
    status->steps_per_second = (double)(coord->head - oldest->step) / seconds;
    if (!spec->stream)
        status->samples_per_second = (double)(spec_samples_before(spec, coord->head) -
                                              spec_samples_before(spec, oldest->step)) /
                                     seconds;
    if (spec->total_steps != OPEN_ENDED)
        status->seconds_left = (double)(spec->total_steps - coord->head) * seconds /
                               (double)(coord->head - oldest->step);
}

/* The holder that has been quiet for longest, if any has something to do. */
static bool explain_awaited(const struct coord *coord, struct error *reason)
{
    uint64_t longest_ms = 0;
    EACH (node, coord, nodes) {
        EACH (worker, node->heartbeat, workers) {
            const struct liveness *its = &worker->liveness;
            if (!node_is_member(node) || !its->awaited || (its->dry && its->quiet_ms == 0) ||
                its->quiet_ms + its->away <= longest_ms)
                continue;
            longest_ms = its->quiet_ms + its->away;
            error_set(reason, "step %" PRIu64 " is waiting for %s.%td%s", coord->head, node->name,
                      worker - node->heartbeat->workers,
                      its->away ? " to come back to the loop" : "");
        }
    }
    return longest_ms > 0;
}

static bool explain_reduction(const struct coord *coord, struct error *reason)
{
    EACH (node, coord, nodes) {
        EACH (worker, node->heartbeat, workers) {
            if (!node_is_member(node) || !worker->liveness.reducing)
                continue;
            error_set(reason, "step %" PRIu64 " is waiting for NCCL on %s", coord->head,
                      node->name);
            return true;
        }
    }
    return false;
}

static void explain_stall(const struct coord *coord, struct error *reason)
{
    const struct plan *plan = &coord->current.plan;
    bool loaded = plan->source.shares_count == 0 || coord->head > plan->base.step ||
                  any_worker_has_applied(coord, plan->base);
    if (maps_explain_wait(coord, reason) || streams_explain_wait(coord, reason) ||
        shards_explain_wait(coord, reason) || downloads_explain_wait(coord, reason) ||
        explain_awaited(coord, reason) || explain_reduction(coord, reason))
        return;
    if (loaded && coord->replication.stuck == plan->stop_at && coord->replication.saving == NEVER)
        error_set(reason,
                  "saving the state of step %" PRIu64
                  " fails, and is tried until a disk works; a second Ctrl-C gives it up",
                  coord->head);
    else if (loaded && coord->head >= plan->stop_at && schedule_lacks_memory(coord))
        error_set(reason,
                  "saving the state of step %" PRIu64
                  " is tried until there is memory for it; a second Ctrl-C gives it up",
                  coord->head);
    else if (!loaded || coord->head >= plan->stop_at)
        error_set(reason, "%s the state of step %" PRIu64 "; see `paceline events` if it lasts",
                  loaded ? "saving" : "loading", coord->head);
    else
        error_set(reason,
                  "step %" PRIu64 " is waiting for the network; check that the nodes can reach "
                  "each other's addresses",
                  coord->head);
}

/* A rank beyond a broken link only seems to be late. */
static struct strbuf name_awaited(const struct coord *coord, const struct node *node,
                                  const struct group_wait *wait)
{
    struct strbuf text;
    strbuf_set(&text, "%s", text_is_set(wait->awaited) ? wait->awaited : "the data");
    EACH (silent, node->heartbeat, silent_peers) {
        const struct node *peer = find_node(coord, silent->incarnation);
        if (peer != NULL && silent->silent_ms >= SILENCE_MS)
            strbuf_set(&text, "the broken link from %s (%s)", peer->name, peer->heartbeat->address);
    }
    return text;
}

/* The longest wait in a group. Ranks often wait for a few seconds, as while one evaluates. */
static void explain_groups(const struct coord *coord, struct error *reason)
{
    uint64_t longest_ms = GROUP_STALL_MS;
    EACH (node, coord, nodes) {
        EACH (worker, node->heartbeat, workers) {
            const struct group_wait *wait = &worker->wait;
            uint64_t ms = wait->ms + (coord->now_ms - node->last_heartbeat_ms);
            /* Nearly equal ones must not take turns. */
            if (!node_is_member(node) || wait->ms == 0 || ms < longest_ms)
                continue;
            longest_ms = ms + HEARTBEAT_MS;
            error_set(reason, "%s.%td is waiting for %s in %s", node->name,
                      worker - node->heartbeat->workers, name_awaited(coord, node, wait).text,
                      wait->operation);
        }
    }
}

static void explain_end(const struct coord *coord, struct error *reason)
{
    if (!coord->replication.closed && !replication_is_idle(coord))
        error_set(reason, "checking the checkpoints, and completing their copies");
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && !worker->gone)
                error_set(reason, "waiting for %s.%td to exit", node->name,
                          worker - node->heartbeat->workers);
    if (coord->reason != NULL)
        error_set(reason, "%s", coord->reason);
}

static enum job_state judge(struct coord *coord, struct error *reason)
{
    const struct plan *plan =
        coord->phase == PHASE_STORING ? &coord->next.plan : &coord->current.plan;
    if (job_has_ended(coord->current.plan.outcome) && outcome_awaits_shared_dir(coord)) {
        error_set(reason, "copying the last checkpoint to the " SHARED_DIR_NAME);
        return JOB_RUNNING;
    }
    if (job_has_ended(coord->current.plan.outcome)) {
        explain_end(coord, reason);
        return coord->outcome;
    }
    if (coord->waiting_for != NULL && coord->now_ms - coord->change_began_ms > HEARTBEAT_MS) {
        error_set(reason, "%s", coord->waiting_for);
        return JOB_WAITING;
    }
    if (plan->shares > 0 && is_stalled(coord))
        explain_stall(coord, reason);
    if (!job_has_ended(plan->outcome) && generation_explain_wait(coord, reason))
        return JOB_WAITING;
    explain_groups(coord, reason);
    if (reason->text[0] == '\0')
        downloads_explain_stall(coord, reason);
    if (plan->shares > 0 || ranks_are_fixed(coord) || job_has_ended(plan->outcome))
        return JOB_RUNNING;
    if (coord->started || admission_may_start(coord, reason))
        error_set(reason, "%s",
                  !coord->started && coord->import.waiting_for != NULL
                      ? coord->import.waiting_for
                      : "waiting for a worker to start");
    return JOB_WAITING;
}

static struct strbuf find_problem(const struct coord *coord)
{
    struct strbuf problem = {""};
    EACH_WITH_DISK (node, coord) {
        for (enum storage_kind kind = 0; problem.text[0] == '\0' && kind < STORAGE_KINDS; kind++) {
            const struct inventory *storage = copy_index_storage(coord, node, kind);
            if (storage != NULL && !inventory_is_healthy(storage))
                strbuf_set(&problem, "%s: %s", node->name, storage->problem);
        }
    }
    EACH (node, coord, nodes)
        if (node_is_member(node) && text_is_set(node->heartbeat->save_problem))
            strbuf_set(&problem, "%s", node->heartbeat->save_problem);
    if (archive_problem(coord) != NULL)
        strbuf_set(&problem, "%s", archive_problem(coord));
    if (coord->database_problem != NULL)
        strbuf_set(&problem, "%s", coord->database_problem);
    return problem;
}

const char *arena_copy_text(struct arena *arena, const char *text)
{
    return or_abort(arena_text(arena, text, strlen(text)));
}

enum worker_state worker_state_of(const struct node *node, uint32_t index)
{
    return node->state == NODE_DOWN ? WORKER_DEAD : node->heartbeat->workers[index].state;
}

static struct node_status describe(const struct coord *coord, const struct node *node,
                                   struct arena *arena)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    const struct plan *plan = &coord->current.plan;
    const struct plan_node *in_plan = planned_node(plan, node->name, node->incarnation);
    struct plan_shard shard = in_plan == NULL ? (struct plan_shard){0} : in_plan->shard;
    struct node_status status = {
        .name = node->name,
        .state = node->state == NODE_UP && node->excluded ? NODE_EXCLUDED : node->state,
        .pid = heartbeat->pid,
        .checkpoint_pid = heartbeat->checkpoint_pid,
        .address = heartbeat->address,
        .sum = heartbeat->sum,
        .shard = (double)range_length(shard.primary) / STRIPES,
        .backup = (double)range_length(shard.backup) / STRIPES,
        .sequencer = plan->serving.sequencer == node->incarnation,
        .heartbeat_seconds = node->message == NULL || node->state == NODE_LEFT
                                 ? NAN
                                 : (double)(coord->now_ms - node->last_heartbeat_ms) / 1000,
        .workers = or_abort(arena_alloc(arena, heartbeat->workers_count, sizeof *status.workers)),
        .workers_count = heartbeat->workers_count};
    for (uint32_t i = 0; i < heartbeat->workers_count; i++) {
        const struct worker_heartbeat *worker = &heartbeat->workers[i];
        const struct plan_worker *planned = change_planned(coord, node, i);
        uint32_t slots = planned == NULL ? 0 : range_length(planned->slots);
        char *name = xformat("%s.%u", node->name, i);
        struct strbuf gpu = {""};
        struct time_spent time_spent = worker->workload.total;
        /* As one that uses Gloo, it never speaks to its broker. */
        bool mute = worker->state == WORKER_TRAINING && ranks_are_fixed(coord) &&
                    time_spent.computing_us + time_spent.waiting_us == 0;
        if (worker->gpu != 0)
            strbuf_set(&gpu, "cuda:%u", worker->gpu - 1);
        status.workers[i] = (struct worker_status){
            .name = arena_copy_text(arena, name),
            .state = worker_state_of(node, i),
            .pid = worker->pid,
            .step = worker->step,
            .slots = coord->record.spec.stream ? slots > 0 : slots,
            .commits = worker->commits,
            .restarts = worker->restarts,
            .gpu = arena_copy_text(arena, gpu.text),
            .operation = worker->wait.operation,
            .waiting_for = worker->wait.awaited,
            .computing_seconds = mute ? NAN : (double)time_spent.computing_us / 1e6,
            .waiting_seconds = mute ? NAN : (double)time_spent.waiting_us / 1e6,
            .busy =
                worker->pid == 0 || !node_is_up(node) ? NAN : busy_share(worker->workload.recent),
            .heartbeat_seconds =
                worker->pid == 0 || mute
                    ? NAN
                    : status.heartbeat_seconds + (double)worker->workload.silent_ms / 1000,
            .operation_seconds =
                worker->wait.ms == 0
                    ? NAN
                    : (double)(worker->wait.ms + coord->now_ms - node->last_heartbeat_ms) / 1000};
        free(name);
    }
    return status;
}

static struct staleness describe_staleness(struct coord *coord, struct arena *arena)
{
    const struct staleness_stats *ages = &coord->staleness_log.staleness;
    uint32_t count = (uint32_t)min_u64(ages->counts_count, STALENESS_BUCKETS);
    uint64_t commits = 0;
    /* By default it falls as the workers leave, which says nothing of a job that has ended. */
    if (!job_has_ended(coord->outcome))
        coord->last_staleness = shards_staleness(coord);
    struct staleness staleness = {
        .bound = coord->last_staleness,
        .most = ages->most,
        .buckets = or_abort(arena_alloc(arena, count, sizeof *staleness.buckets)),
        .buckets_count = count};
    for (uint32_t i = 0; i < count; i++) {
        staleness.buckets[i] =
            (struct staleness_bucket){staleness_bucket_limit(i), ages->counts[i]};
        commits += ages->counts[i];
    }
    staleness.mean = commits == 0 ? NAN : (double)ages->total / (double)commits;
    EACH (node, coord, nodes)
        staleness.recomputed += node->heartbeat->server.recomputed;
    return staleness;
}

/* Those that took part in the end are all listed, and of the others only the latest to go. */
static bool is_listed(const struct coord *coord, const struct node *node)
{
    uint32_t later = 0;
    if (node_is_up(node) || node->had_slots ||
        (coord->ended_at_ms != 0 && node->heard_at_ms >= coord->ended_at_ms))
        return true;
    EACH (other, coord, nodes) {
        bool took_part = coord->ended_at_ms != 0 && other->heard_at_ms >= coord->ended_at_ms;
        later += !node_is_up(other) && !took_part &&
                 (other->heard_at_ms > node->heard_at_ms ||
                  (other->heard_at_ms == node->heard_at_ms && other > node));
        if (later == DEPARTED_SHOWN)
            return false;
    }
    return true;
}

static bool is_gone(const struct coord *coord, struct save_id id)
{
    EACH (checkpoint, &coord->record, checkpoints)
        if (saves_equal(checkpoint->id, id))
            return checkpoint->gone_since_ms != 0;
    return false;
}

static void count_checkpoint(const struct coord *coord, struct save_id id, struct status *status)
{
    if (is_gone(coord, id))
        return;
    status->checkpoints++;
    status->checkpoint.step = id.state.step;
}

struct status status_build(struct coord *coord, bool for_record, struct arena *arena)
{
    const struct spec *spec = &coord->record.spec;
    const struct keep *stored = &coord->stored.keep;
    struct error reason = {{0}};
    struct status status = {.state = judge(coord, &reason),
                            .step = coord->head,
                            .total_steps = spec->total_steps == OPEN_ENDED ? 0 : spec->total_steps,
                            .loss = coord->progress.loss,
                            .lr = coord->progress.lr,
                            .seconds_left = NAN,
                            .faults = coord->faults,
                            .first_fault = coord->first_fault,
                            .plan = coord->current.plan.number,
                            .coordinator.pid = coord->pid};
    /* Clients may act on a checkpoint only once it would survive the coordinator. */
    if (!for_record && coord->stored.revision != 0)
        EACH (id, stored, saves)
            count_checkpoint(coord, *id, &status);
    else
        EACH (checkpoint, &coord->record, checkpoints)
            count_checkpoint(coord, checkpoint->id, &status);
    if (coord_is_async(coord)) {
        status.mode = MODE_ASYNC;
        status.staleness = describe_staleness(coord, arena);
    }
    status.saving = coord->replication.saving != NEVER;
    status.checkpoint_problem = arena_copy_text(arena, find_problem(coord).text);
    if (status.state == JOB_RUNNING && text_is_set(status.checkpoint_problem))
        error_set(&reason, "%s%scheckpoints have a problem: %s", reason.text,
                  reason.text[0] == '\0' ? "" : "; ", status.checkpoint_problem);
    status.reason = arena_copy_text(arena, reason.text);
    if (spec->total_steps > 0) {
        status.epoch = min_u64(coord->head, spec->total_steps - 1) / spec_steps_per_epoch(spec);
        fill_rates(coord, &status);
    }
    goodput_describe(coord, &status);
    history_describe(coord, &status, arena);
    if (status.state == JOB_RUNNING && !for_record && !job_has_ended(coord->outcome) &&
        !(coord->started && is_stalled(coord)))
        status.bottleneck = bottleneck_find(coord, arena);
    if (!for_record)
        downloads_describe(coord, &status, arena);
    status.nodes = or_abort(arena_alloc(arena, coord->nodes_count, sizeof *status.nodes));
    EACH (node, coord, nodes)
        if (is_listed(coord, node))
            status.nodes[status.nodes_count++] = describe(coord, node, arena);
    status.departed_nodes = coord->departed_nodes + coord->nodes_count - status.nodes_count;
    return status;
}

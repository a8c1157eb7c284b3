#include "coord/monitor/status.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/checkpoint/copy_index.h"
#include "coord/job/kind.h"
#include "coord/job/progress.h"
#include "coord/membership/archive.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/monitor/bottleneck.h"
#include "coord/monitor/downloads.h"
#include "coord/monitor/goodput.h"
#include "coord/monitor/history.h"
#include "coord/monitor/staleness.h"
#include "coord/monitor/throughput.h"
#include "coord/monitor/waiting.h"

static const char *copy_text(struct arena *arena, const char *text)
{
    return or_abort(arena_text(arena, text, strlen(text)));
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
    EACH (node, &coord->membership, nodes)
        if (node_is_member(node) && text_is_set(node->heartbeat->save_problem))
            strbuf_set(&problem, "%s", node->heartbeat->save_problem);
    if (archive_problem(coord) != NULL)
        strbuf_set(&problem, "%s", archive_problem(coord));
    if (coord->store.database_problem != NULL)
        strbuf_set(&problem, "%s", coord->store.database_problem);
    return problem;
}

static struct node_status describe_node(const struct coord *coord, const struct node *node,
                                        struct arena *arena)
{
    const struct heartbeat *heartbeat = node->heartbeat;
    const struct plan *plan = &coord->change.current.plan;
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
        .sequencer = plan->servers_plan.sequencer == node->incarnation,
        .heartbeat_seconds = node->message == NULL || node->state == NODE_LEFT
                                 ? NAN
                                 : (double)(coord->now_ms - node->last_heartbeat_ms) / 1000,
        .workers = or_abort(arena_alloc(arena, heartbeat->workers_count, sizeof *status.workers)),
        .workers_count = heartbeat->workers_count};
    for (uint32_t i = 0; i < heartbeat->workers_count; i++) {
        const struct worker_heartbeat *worker = &heartbeat->workers[i];
        const struct plan_worker *planned = planned_current_worker(coord, node, i);
        uint32_t slots = planned == NULL ? 0 : range_length(planned->slots);
        char *name = xformat("%s.%u", node->name, i);
        struct strbuf gpu = {""};
        struct time_spent time_spent = worker->workload.total;
        /* A worker that uses Gloo, for example, never speaks to its broker, so its times are
         * unknown. */
        bool mute = worker->state == WORKER_TRAINING && kind_has_fixed_ranks(coord) &&
                    time_spent.computing_us + time_spent.waiting_us == 0;
        if (worker->on_gpu)
            strbuf_set(&gpu, "cuda:%u", worker->gpu);
        status.workers[i] = (struct worker_status){
            .name = copy_text(arena, name),
            .state = node_worker_state(node, i),
            .pid = worker->pid,
            .step = worker->step,
            .slots = coord->job.record.spec.stream ? slots > 0 : slots,
            .commits = worker->commits,
            .restarts = worker->restarts,
            .gpu = copy_text(arena, gpu.text),
            .operation = worker->wait.operation,
            .waiting_for = worker->wait.awaited,
            .computing_seconds = mute ? NAN : (double)time_spent.computing_us / 1e6,
            .waiting_seconds = mute ? NAN : (double)time_spent.waiting_us / 1e6,
            .busy = worker->pid == 0 || !node_is_up(node)
                        ? NAN
                        : bottleneck_busy_share(worker->workload.recent),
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

/* Every node that took part in the end is listed. Of the others that have gone, only the latest
 * are. */
static bool is_listed(const struct coord *coord, const struct node *node)
{
    uint32_t later = 0;
    if (node_is_up(node) || node->had_slots ||
        (coord->job.end_planned && node->heard_at_ms >= coord->job.ended_at_ms))
        return true;
    EACH (other, &coord->membership, nodes) {
        bool took_part = coord->job.end_planned && other->heard_at_ms >= coord->job.ended_at_ms;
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
    EACH (checkpoint, &coord->job.record, checkpoints)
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

static struct bottleneck describe_bottleneck(const struct coord *coord, struct arena *arena)
{
    struct bottleneck_verdict verdict = bottleneck_find(coord);
    return (struct bottleneck){verdict.kind, copy_text(arena, verdict.name.text), verdict.peer,
                               copy_text(arena, verdict.text.text)};
}

struct status status_build(struct coord *coord, bool for_record, struct arena *arena)
{
    const struct spec *spec = &coord->job.record.spec;
    const struct keep *stored = &coord->store.stored.keep;
    struct strbuf reason = {{0}};
    uint64_t total = progress_total_steps(coord);
    struct status status = {.state = waiting_explain(coord, &reason),
                            .step = coord->job.head,
                            .total_steps = total == OPEN_ENDED ? 0 : total,
                            .loss = coord->job.progress.loss,
                            .lr = coord->job.progress.lr,
                            .seconds_left = NAN,
                            .faults = coord->faults.count,
                            .first_fault = coord->faults.first,
                            .plan = coord->change.current.plan.number,
                            .coordinator.pid = coord->pid};
    /* Clients may act on a checkpoint only once it would survive the coordinator. */
    if (!for_record && coord->store.stored.revision != 0)
        EACH (id, stored, saves)
            count_checkpoint(coord, *id, &status);
    else
        EACH (checkpoint, &coord->job.record, checkpoints)
            count_checkpoint(coord, checkpoint->id, &status);
    if (kind_of_job(coord)->async) {
        status.mode = MODE_ASYNC;
        status.staleness = staleness_describe(coord, arena);
    }
    status.saving = coord->replication.saving != NEVER;
    status.checkpoint_problem = copy_text(arena, find_problem(coord).text);
    if (status.state == JOB_RUNNING && text_is_set(status.checkpoint_problem))
        strbuf_set(&reason, "%s%scheckpoints have a problem: %s", reason.text,
                   reason.text[0] == '\0' ? "" : "; ", status.checkpoint_problem);
    status.reason = copy_text(arena, reason.text);
    if (spec->total_steps > 0) {
        status.epoch =
            spec->shards > 0
                ? coord->job.progress.epoch
                : spec_step_in_order(spec, min_u64(coord->job.head, spec->total_steps - 1)) /
                      spec_steps_per_epoch(spec);
        throughput_describe(coord, &status);
    }
    goodput_describe(coord, &status);
    history_describe(coord, &status, arena);
    if (status.state == JOB_RUNNING && !for_record && !job_has_ended(coord->job.outcome) &&
        !(coord->job.started && throughput_is_stalled(coord)))
        status.bottleneck = describe_bottleneck(coord, arena);
    if (!for_record)
        downloads_describe(coord, &status, arena);
    status.nodes =
        or_abort(arena_alloc(arena, coord->membership.nodes_count, sizeof *status.nodes));
    EACH (node, &coord->membership, nodes)
        if (is_listed(coord, node))
            status.nodes[status.nodes_count++] = describe_node(coord, node, arena);
    status.departed_nodes =
        coord->membership.departed_nodes + coord->membership.nodes_count - status.nodes_count;
    return status;
}

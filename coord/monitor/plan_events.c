#include "coord/monitor/plan_events.h"

#include <stdlib.h>
#include <string.h>

#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/events.h"
#include "coord/job/kind.h"
#include "coord/job/progress.h"
#include "coord/job/resume.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/membership/servers.h"
#include "coord/monitor/goodput.h"
#include "coord/plan/slots.h"

#define STAYS_ENDED "to train on, make it longer or give --accept-changes"

/* For a job that is started again and has nothing left to do, or else "". */
static const char *describe_earlier_end(const struct coord *coord, const struct plan *plan)
{
    static const char *const texts[] = {
        [ENDED_BY_STOP] =
            "; its program has ended the job already, so nothing is trained; " STAYS_ENDED,
        [ENDED_BY_STREAMS] = "; the job has finished already, as its streams ran dry, so nothing "
                             "is trained; " STAYS_ENDED,
        [ENDED_BY_LEAVING] = "; the job has finished already, as every worker left, so nothing is "
                             "trained; " STAYS_ENDED};
    const struct early_end *end = &coord->job.record.early_end;
    if (plan->base.step >= coord->job.record.spec.total_steps)
        return "; the job has finished already, so nothing is trained; to train on, make it longer";
    return resume_has_ended(coord) && plan->base.step == end->step ? texts[end->cause] : "";
}

static void report_start(struct coord *coord, const struct plan *plan)
{
    uint32_t holders = planned_count_workers(coord, plan);
    uint64_t total = coord->job.record.spec.total_steps;
    bool resumed = plan->source.shares_count > 0;
    struct strbuf what = {"training until the streams run dry"};
    uint64_t epochs = coord->job.record.spec.epochs;
    if (!coord->job.record.spec.stream)
        strbuf_set(&what, "training until its program ends the job");
    if (epochs != 0)
        strbuf_set(&what, "training for %" PRIu64 " epoch%s", epochs, plural(epochs));
    if (resumed)
        strbuf_set(&what, "resuming from the checkpoint of step %" PRIu64, plan->base.step);
    if (total != OPEN_ENDED && resumed)
        strbuf_set(&what, "%s of %" PRIu64, what.text, total);
    else if (total != OPEN_ENDED)
        strbuf_set(&what, "training for %" PRIu64 " steps", total);
    events_emit(coord, resumed ? EVENT_JOB_RESUMED : EVENT_JOB_STARTED, NULL, NULL,
                "%s, on %u worker%s%s%s", what.text, holders, plural(holders),
                plan_has_servers(plan) ? ", in async mode" : "", describe_earlier_end(coord, plan));
}

/* What became of a worker that had slots, and has none in the next plan. */
static const char *describe_loss(const struct coord *coord, uint64_t incarnation, uint32_t index,
                                 const struct plan_worker *next)
{
    if (next != NULL && next->reloads)
        return "takes a copy of the state, and follows until it has caught up";
    if (next != NULL && next->benched)
        return "has kept the others waiting, and follows until it has caught up";
    if (next != NULL && nodes_find(coord, incarnation)->heartbeat->workers[index].liveness.away)
        return "has left the loop, and its slots move";
    if (next != NULL && nodes_find(coord, incarnation)->heartbeat->workers[index].liveness.dry)
        return "has no more batches, and follows";
    return coord->job.record.spec.every_rank ? "is out" : "is out, and its slots move";
}

/* Names each worker that has slots in `plan` and none in `other`. */
static void report_difference(struct coord *coord, const struct plan *plan,
                              const struct plan *other)
{
    const struct plan *next = &coord->change.next.plan;
    uint32_t holders = planned_holders(next);
    EACH (node, plan, nodes) {
        for (uint32_t i = 0; i < node->workers_count; i++) {
            const struct plan_worker *there = planned_worker(
                planned_node(other, node->name, node->incarnation), i, node->workers[i].start);
            if (range_length(node->workers[i].slots) == 0 ||
                (there != NULL && range_length(there->slots) > 0))
                continue;
            enum event_kind kind =
                there != NULL && there->benched ? EVENT_WORKER_BENCHED : EVENT_SLOTS_MOVED;
            char *name = xformat("%s.%u", node->name, i);
            struct strbuf text;
            struct strbuf cause = {""};
            strbuf_set(&text, "%s %s: step %" PRIu64 " runs on %u worker%s", name,
                       plan == next ? "has joined"
                                    : describe_loss(coord, node->incarnation, i, there),
                       next->base.step, holders, plural(holders));
            if (plan != next && kind == EVENT_WORKER_BENCHED)
                strbuf_set(&cause, "%s kept the others waiting", name);
            events_emit_full(coord,
                             (struct event){.kind = plan == next ? EVENT_WORKER_JOINED : kind,
                                            .node = node->name,
                                            .worker = name,
                                            .text = text.text,
                                            .cause = cause.text});
            free(name);
        }
    }
}

static void report_end(struct coord *coord, const struct plan *plan)
{
    const struct checkpoint *newest = checkpoints_newest_whole(coord);
    goodput_close(coord);
    if (plan->outcome == JOB_FINISHED && text_is_set(plan->reason))
        events_emit(coord, EVENT_JOB_FINISHED, NULL, NULL, "finished: %s", plan->reason);
    else if (plan->outcome == JOB_FINISHED)
        events_emit(coord, EVENT_JOB_FINISHED, NULL, NULL, "finished all %" PRIu64 " steps",
                    plan->base.step);
    else if (plan->outcome == JOB_FAILED)
        events_emit(coord, EVENT_JOB_FAILED, NULL, NULL, "the job failed: %s", plan->reason);
    else if (resume_has_ended(coord))
        events_emit(
            coord, EVENT_JOB_STOPPED, NULL, NULL,
            "done at step %" PRIu64 ", where its program has ended the job%s%s; " STAYS_ENDED,
            coord->job.record.early_end.step, text_is_set(plan->reason) ? ": " : "", plan->reason);
    else if (newest != NULL)
        events_emit(coord, EVENT_JOB_STOPPED, NULL, NULL,
                    "stopped%s%s; start again with the same %s to resume from step %" PRIu64,
                    text_is_set(plan->reason) ? ": " : "", plan->reason,
                    context_has_place(coord) ? "place" : "--dir", newest->id.state.step);
    else
        events_emit(coord, EVENT_JOB_STOPPED, NULL, NULL, "stopped%s%s",
                    text_is_set(plan->reason) ? ": " : "", plan->reason);
}

/* For example, "the parameters are on s0 and s1". */
static struct strbuf describe_shards(const struct plan *plan)
{
    struct strbuf text = {""};
    const char *stand_in = NULL;
    uint32_t count = 0;
    EACH (node, plan, nodes) {
        if (range_length(node->shard.primary) > 0)
            strbuf_set(&text, "%s%s%s", text.text,
                       count++ == 0                         ? "the parameters are on "
                       : node->shard.primary.end == STRIPES ? " and "
                                                            : ", ",
                       node->name);
        else if (range_length(node->shard.backup) > 0)
            stand_in = node->name;
    }
    if (stand_in != NULL)
        strbuf_set(&text, "%s, with a backup on %s", text.text, stand_in);
    else if (count > 0)
        strbuf_set(&text, "%s, %s", text.text,
                   count > 1 ? "and each keeps another's backup"
                             : "with no other node for a backup");
    return text;
}

static bool any_stripe_moves(const struct plan *plan)
{
    EACH (node, plan, nodes)
        if ((shard_stripes(&node->shard) & ~node->shard.held) != 0)
            return true;
    return false;
}

static void report_shards(struct coord *coord, bool from_nothing)
{
    const struct plan *plan = &coord->change.next.plan;
    const struct plan *before = &coord->change.current.plan;
    bool repeats = from_nothing && plan_initializes_servers(before) && !servers_are_open(coord) &&
                   before->base.step == plan->base.step;
    if (coord->job.trained && coord->job.head > plan->base.step)
        events_emit(coord, EVENT_STATE_LOST, NULL, NULL,
                    "both copies of a shard are lost, and with them the state of step %" PRIu64
                    "; going back to %s %" PRIu64,
                    coord->job.head,
                    plan->source.shares_count > 0 ? "the checkpoint of step" : "step",
                    plan->base.step);
    if (!plan_has_servers(plan))
        return;
    if (from_nothing && !repeats)
        report_start(coord, plan);
    if ((any_stripe_moves(plan) && !repeats) ||
        strcmp(describe_shards(plan).text, describe_shards(before).text) != 0)
        events_emit(coord, EVENT_SHARDS_MOVED, NULL, NULL, "%s", describe_shards(plan).text);
}

static bool has_lost_steps(const struct coord *coord, bool from_nothing)
{
    const struct plan *plan = &coord->change.next.plan;
    /* Local steps that the others have done too are merged again. */
    uint64_t kept = max_u64(plan->base.step + !from_nothing, plan->local.unmerged_to);
    return (coord->job.trained && coord->job.head > kept) ||
           (plan->base.plan != 0 && coord->job.former_head > kept);
}

static void report_slots(struct coord *coord, bool from_nothing, bool rolls_back)
{
    const struct plan *plan = &coord->change.next.plan;
    const struct plan *before = &coord->change.current.plan;
    uint32_t holders = planned_count_workers(coord, plan);
    if (rolls_back && coord->job.trained)
        events_emit(coord, EVENT_STATE_LOST, NULL, NULL,
                    "the state of step %" PRIu64 " cannot be trusted; going back to step %" PRIu64,
                    coord->job.head, plan->base.step);
    else if (has_lost_steps(coord, from_nothing))
        events_emit(coord, EVENT_STATE_LOST, NULL, NULL,
                    "no worker has the state of step %" PRIu64
                    " any more; going back to step %" PRIu64,
                    progress_reached(coord), plan->base.step);
    if (holders > 0 && from_nothing &&
        (!coord->job.trained || planned_holders(before) == 0 ||
         (before->source.shares_count > 0 && plan->base.step < before->base.step))) {
        report_start(coord, plan);
    } else if (holders > 0 && before->number != 0 && !coord->change.next.exhausted) {
        report_difference(coord, before, plan);
        report_difference(coord, plan, before);
    }
}

void plan_events_emit(struct coord *coord, bool from_nothing, bool rolls_back)
{
    const struct plan *plan = &coord->change.next.plan;
    const struct plan *before = &coord->change.current.plan;
    uint32_t holders = planned_count_workers(coord, plan);
    /* Such a plan has no base, and "from step 0" would read as a rollback. */
    if (holders == 0 && job_has_ended(plan->outcome))
        events_emit(coord, EVENT_PLAN, NULL, NULL, "plan %u: the job ends", plan->number);
    else if (holders == 0 && plan->base.plan == 0)
        events_emit(coord, EVENT_PLAN, NULL, NULL, "plan %u: no worker trains", plan->number);
    else
        events_emit(coord, EVENT_PLAN, NULL, NULL,
                    "plan %u: from step %" PRIu64 ", %u worker%s on %u node%s", plan->number,
                    plan->base.step, holders, plural(holders), plan->nodes_count,
                    plural(plan->nodes_count));
    if (job_has_ended(plan->outcome)) {
        if (plan->outcome != before->outcome)
            report_end(coord, plan);
    } else if (kind_of_job(coord)->state_on_servers) {
        report_shards(coord, from_nothing);
    } else {
        report_slots(coord, from_nothing, rolls_back);
    }
}

static bool only_follows(const struct node *node)
{
    EACH (worker, node->heartbeat, workers)
        if (worker->admitted && !node->had_slots && node_is_connected(node))
            return true;
    return false;
}

void plan_events_report_surplus(struct coord *coord)
{
    const struct plan *plan = &coord->change.current.plan;
    if (coord->change.phase != PHASE_STEADY || plan->holders == 0 || plan_has_servers(plan) ||
        job_has_ended(coord->job.outcome) ||
        plan->holders < slots_most_holders(&coord->job.record.spec, plan))
        return;
    EACH (node, &coord->membership, nodes) {
        if (node->history.told_surplus || !only_follows(node))
            continue;
        node->history.told_surplus = true;
        events_emit(coord, EVENT_WARNING, node->name, NULL,
                    "%s only follows until a worker is lost, since a step has work for no more "
                    "than %u worker%s",
                    node->name, plan->holders, plural(plan->holders));
    }
}

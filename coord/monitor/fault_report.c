#include "coord/monitor/fault_report.h"

#include "common/util/text.h"
#include "coord/job/events.h"
#include "coord/job/faults.h"
#include "coord/job/kind.h"
#include "coord/membership/generation.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"
#include "coord/policy/stragglers.h"

/* Workers that do not run in lockstep stay in the plan while they are stuck. */
static uint32_t count_stuck(const struct coord *coord)
{
    uint32_t count = 0;
    uint64_t patience = stragglers_patience_ms(coord);
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            count += !kind_of_job(coord)->lockstep && node_is_connected(node) &&
                     worker->state == WORKER_TRAINING && worker->liveness.quiet_ms >= patience;
    return count;
}

static struct strbuf describe_action(const struct coord *coord, const struct fault *fault)
{
    uint32_t workers = planned_count_workers(coord, &coord->change.current.plan);
    workers -= (uint32_t)min_u64(workers, count_stuck(coord));
    struct strbuf action = {""};
    if (job_has_ended(coord->job.outcome)) {
        strbuf_set(&action, "the job has %s", job_state_names[coord->job.outcome]);
        return action;
    }
    if (fault->lost_steps > 0)
        strbuf_set(&action, "the job went back to step %" PRIu64 ", and ", fault->back_to);
    else if (fault->slots_moved || fault->shards_moved)
        strbuf_set(&action, "%s moved, and ", fault->slots_moved ? "slots" : "parameters");
    if (coord->goodput.running)
        strbuf_set(&action, "%straining goes on with %u worker%s", action.text, workers,
                   plural(workers));
    else if (coord->membership.generation.number != fault->generation)
        strbuf_set(&action, "all workers start again, and repeat all that they have not saved");
    else if (nodes_count_up(coord) == 0)
        strbuf_set(&action, "the job waits for nodes");
    else
        strbuf_set(&action, "the workers go on");
    return action;
}

void fault_report_recovery(struct coord *coord, double lost_ms)
{
    struct fault fault = faults_close(coord, lost_ms);
    if (fault.causes == 0)
        return;
    struct strbuf action = describe_action(coord, &fault);
    struct strbuf text;
    /* Only the step loop shows when the work is back where it was. */
    strbuf_set(&text, "%s; the fault%s cost %s%.2f s", action.text, plural(fault.causes),
               coord->job.head == 0 ? "at least " : "", fault.lost_ms / 1000);
    if (fault.lost_steps > 0)
        strbuf_set(&text, "%s, with %" PRIu64 " step%s to do again", text.text, fault.lost_steps,
                   plural(fault.lost_steps));
    events_emit_full(coord, (struct event){.kind = EVENT_FAULT,
                                           .node = fault.node.text,
                                           .worker = fault.worker.text,
                                           .text = text.text,
                                           .cause = fault.cause.text,
                                           .action = action.text,
                                           .lost_seconds = fault.lost_ms / 1000,
                                           .lost_steps = fault.lost_steps});
}

void fault_report_advance(struct coord *coord)
{
    const struct fault *fault = &coord->faults.current;
    if (!fault->open || coord->goodput.running || coord->job.started ||
        coord->job.former_head > 0 || job_has_ended(coord->job.outcome) ||
        !nodes_have_all_reported(coord) || generation_is_changing(coord))
        return;
    bool restarted = coord->membership.generation.number != fault->generation;
    fault_report_recovery(coord, restarted ? (double)(coord->now_ms - fault->since_ms) : 0);
}

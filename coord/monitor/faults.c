/* Each fault as one event, with its cause, what was done about it, and its cost. Faults that come
 * before the job has recovered from the first are told together. */
#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/core.h"

/* Slots can move, and steps go on, before the news of the death that is behind it. */
enum { LATE_CAUSE_MS = 5000, MOST_CAUSES = 4 };

static bool is_cause(const struct coord *coord, enum event_kind kind)
{
    if (kind == EVENT_STATE_LOST || kind == EVENT_WORKERS_RESTARTED)
        return coord->fault.causes == 0;
    return kind == EVENT_WORKER_DIED || kind == EVENT_NODE_LOST || kind == EVENT_NODE_EXCLUDED ||
           kind == EVENT_WORKER_BENCHED || kind == EVENT_NCCL_FAILED ||
           kind == EVENT_COORDINATOR_RESTARTED;
}

static void add_cause(struct fault *fault, const struct event *event, const char *cause)
{
    if (fault->causes++ == 0) {
        error_set(&fault->cause, "%s", cause);
        error_set(&fault->node, "%s", event->node == NULL ? "" : event->node);
        error_set(&fault->worker, "%s", event->worker == NULL ? "" : event->worker);
    } else if (fault->causes <= MOST_CAUSES) {
        error_set(&fault->cause, "%s; then %s", fault->cause.text, cause);
    }
}

static uint64_t last_valid_step(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (coord->next.plan.base.plan != 0)
        return coord->next.plan.base.step;
    return newest == NULL ? 0 : newest->id.state.step;
}

static void open_fault(struct coord *coord)
{
    struct fault *fault = &coord->fault;
    if (fault->open)
        return;
    if (coord->now_ms > fault->since_ms + LATE_CAUSE_MS)
        *fault = (struct fault){0};
    fault->open = true;
    fault->since_ms = coord->now_ms;
    fault->generation = coord->generation.number;
}

void faults_on_event(struct coord *coord, const struct event *event)
{
    struct fault *fault = &coord->fault;
    const char *cause = text_is_set(event->cause) ? event->cause : event->text;
    bool caused = is_cause(coord, event->kind);
    if (caused) {
        coord->faults++;
        if (coord->first_fault == NULL)
            coord->first_fault = xformat("%s", cause);
    }
    bool moves = event->kind == EVENT_SLOTS_MOVED ||
                 (event->kind == EVENT_WORKER_BENCHED && !coord_is_async(coord));
    bool under_way = coord->goodput.running || ranks_are_fixed(coord) ||
                     event->kind == EVENT_COORDINATOR_RESTARTED;
    if (!under_way || coord->goodput.closed || !(caused || moves || fault->open))
        return;
    open_fault(coord);
    fault->slots_moved |= moves;
    fault->shards_moved |= event->kind == EVENT_SHARDS_MOVED;
    if (caused)
        add_cause(fault, event, cause);
    if (event->kind == EVENT_STATE_LOST) {
        fault->back_to = last_valid_step(coord);
        fault->lost_steps += coord->head - min_u64(coord->head, fault->back_to);
    }
}

/* In async mode they stay in the plan. */
static uint32_t count_stuck(const struct coord *coord)
{
    uint32_t count = 0;
    uint64_t patience = patience_ms(coord);
    EACH (node, coord, nodes)
        EACH (worker, node->heartbeat, workers)
            count += coord_is_async(coord) && node_is_connected(node) &&
                     worker->state == WORKER_TRAINING && worker->liveness.quiet_ms >= patience;
    return count;
}

static struct strbuf describe_action(const struct coord *coord)
{
    const struct fault *fault = &coord->fault;
    uint32_t workers = plan_count_workers(coord, &coord->current.plan);
    workers -= (uint32_t)min_u64(workers, count_stuck(coord));
    struct strbuf action = {""};
    if (job_has_ended(coord->outcome)) {
        strbuf_set(&action, "the job has %s", job_state_names[coord->outcome]);
        return action;
    }
    if (fault->lost_steps > 0)
        strbuf_set(&action, "the job went back to step %" PRIu64 ", and ", fault->back_to);
    else if (fault->slots_moved || fault->shards_moved)
        strbuf_set(&action, "%s moved, and ", fault->slots_moved ? "slots" : "parameters");
    if (coord->goodput.running)
        strbuf_set(&action, "%straining goes on with %u worker%s", action.text, workers,
                   plural(workers));
    else if (coord->generation.number != fault->generation)
        strbuf_set(&action, "all workers start again, from what they have saved themselves");
    else
        strbuf_set(&action, "the workers go on");
    return action;
}

static void tell(struct coord *coord)
{
    struct fault fault = coord->fault;
    struct strbuf action = describe_action(coord);
    struct strbuf text;
    coord->fault = (struct fault){0};
    if (fault.causes > MOST_CAUSES)
        error_set(&fault.cause, "%s; and %u more", fault.cause.text, fault.causes - MOST_CAUSES);
    strbuf_set(&text, "%s; the fault%s cost %.2f s", action.text, plural(fault.causes),
               fault.lost_ms / 1000);
    if (fault.lost_steps > 0)
        strbuf_set(&text, "%s, with %" PRIu64 " step%s to do again", text.text, fault.lost_steps,
                   plural(fault.lost_steps));
    coord_tell(coord, (struct event){.kind = EVENT_FAULT,
                                     .node = fault.node.text,
                                     .worker = fault.worker.text,
                                     .text = text.text,
                                     .cause = fault.cause.text,
                                     .action = action.text,
                                     .lost_seconds = fault.lost_ms / 1000,
                                     .lost_steps = fault.lost_steps});
}

void faults_on_recovery(struct coord *coord, double lost_ms)
{
    struct fault *fault = &coord->fault;
    fault->open = false;
    fault->since_ms = coord->now_ms;
    fault->lost_ms += lost_ms;
    if (fault->causes > 0)
        tell(coord);
}

void faults_on_end(struct coord *coord)
{
    struct fault *fault = &coord->fault;
    const struct checkpoint *newest = checkpoints_newest(coord);
    uint64_t is_valid =
        fault->lost_steps > 0 ? min_u64(coord->head, last_valid_step(coord)) : coord->head;
    if (coord->outcome == JOB_FAILED && fault->open) {
        uint64_t saved = min_u64(is_valid, newest == NULL ? 0 : newest->id.state.step);
        fault->lost_steps += is_valid - saved;
        is_valid = saved;
    }
    goodput_close(coord, is_valid);
    if (fault->open)
        faults_on_recovery(coord, (double)(coord->now_ms - fault->since_ms));
}

/* Without steps, a fault is over when the workers are running. */
void faults_advance(struct coord *coord)
{
    const struct fault *fault = &coord->fault;
    if (!fault->open || coord->goodput.running || coord->started || job_has_ended(coord->outcome) ||
        !membership_has_heard_all(coord) || generation_is_changing(coord))
        return;
    bool restarted = coord->generation.number != fault->generation;
    faults_on_recovery(coord, restarted ? (double)(coord->now_ms - fault->since_ms) : 0);
}

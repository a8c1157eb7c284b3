#include "coord/job/faults.h"

#include <stdlib.h>

#include "common/util/assert.h"
#include "common/util/text.h"
#include "common/util/xalloc.h"
#include "coord/job/checkpoints.h"
#include "coord/job/kind.h"
#include "coord/job/progress.h"

/* Slots can move, and steps go on, before the death that caused it is reported. */
enum { LATE_CAUSE_MS = 5000, MOST_CAUSES = 4 };

static bool is_cause(const struct coord *coord, enum event_kind kind)
{
    if (kind == EVENT_STATE_LOST || kind == EVENT_WORKERS_RESTARTED)
        return coord->faults.current.causes == 0;
    return kind == EVENT_WORKER_DIED || kind == EVENT_NODE_LOST || kind == EVENT_NODE_EXCLUDED ||
           kind == EVENT_WORKER_BENCHED || kind == EVENT_NCCL_FAILED ||
           kind == EVENT_COORDINATOR_RESTARTED;
}

static void add_cause(struct fault *fault, const struct event *event, const char *cause)
{
    if (fault->causes++ == 0) {
        strbuf_set(&fault->cause, "%s", cause);
        strbuf_set(&fault->node, "%s", event->node == NULL ? "" : event->node);
        strbuf_set(&fault->worker, "%s", event->worker == NULL ? "" : event->worker);
    } else if (fault->causes <= MOST_CAUSES) {
        strbuf_set(&fault->cause, "%s; then %s", fault->cause.text, cause);
    }
}

static uint64_t last_valid_step(const struct coord *coord)
{
    const struct checkpoint *newest = checkpoints_newest(coord);
    if (coord->change.next.plan.base.plan != 0)
        return coord->change.next.plan.base.step;
    return newest == NULL ? 0 : newest->id.state.step;
}

static void open_fault(struct coord *coord)
{
    struct fault *fault = &coord->faults.current;
    if (fault->open)
        return;
    if (coord->now_ms > fault->since_ms + LATE_CAUSE_MS)
        *fault = (struct fault){0};
    fault->open = true;
    fault->since_ms = coord->now_ms;
    fault->generation = coord->membership.generation.number;
}

void faults_restore(struct coord *coord, const struct status *stored)
{
    coord->faults.count = stored->faults;
    if (text_is_set(stored->first_fault))
        coord->faults.first = xformat("%s", stored->first_fault);
}

void faults_on_event(struct coord *coord, const struct event *event)
{
    struct fault *fault = &coord->faults.current;
    const char *cause = text_is_set(event->cause) ? event->cause : event->text;
    bool caused = is_cause(coord, event->kind);
    if (caused) {
        coord->faults.count++;
        if (coord->faults.first == NULL)
            coord->faults.first = xformat("%s", cause);
    }
    bool moves = event->kind == EVENT_SLOTS_MOVED ||
                 (event->kind == EVENT_WORKER_BENCHED && kind_of_job(coord)->lockstep);
    bool under_way = coord->goodput.running || kind_has_fixed_ranks(coord) ||
                     event->kind == EVENT_COORDINATOR_RESTARTED ||
                     (fault->open && coord->job.former_head > 0);
    if (!under_way || coord->goodput.closed || !(caused || moves || fault->open))
        return;
    open_fault(coord);
    fault->slots_moved |= moves;
    fault->shards_moved |= event->kind == EVENT_SHARDS_MOVED;
    if (caused)
        add_cause(fault, event, cause);
    if (event->kind == EVENT_STATE_LOST) {
        fault->back_to = last_valid_step(coord);
        uint64_t reached = progress_reached(coord);
        fault->lost_steps += reached - min_u64(reached, fault->back_to);
    }
}

struct fault faults_close(struct coord *coord, double lost_ms)
{
    struct fault *fault = &coord->faults.current;
    ASSERT(fault->open);
    fault->open = false;
    fault->since_ms = coord->now_ms;
    fault->lost_ms += lost_ms;
    struct fault closed = *fault;
    if (closed.causes > MOST_CAUSES)
        strbuf_set(&closed.cause, "%s; and %u more", closed.cause.text,
                   closed.causes - MOST_CAUSES);
    if (closed.causes > 0)
        *fault = (struct fault){0};
    return closed;
}

uint64_t faults_on_end(struct coord *coord)
{
    struct fault *fault = &coord->faults.current;
    const struct checkpoint *newest = checkpoints_newest(coord);
    uint64_t valid_step =
        fault->lost_steps > 0 ? min_u64(coord->job.head, last_valid_step(coord)) : coord->job.head;
    if (coord->job.outcome == JOB_FAILED && fault->open) {
        uint64_t saved = min_u64(valid_step, newest == NULL ? 0 : newest->id.state.step);
        fault->lost_steps += valid_step - saved;
        valid_step = saved;
    }
    return valid_step;
}

void faults_clear(struct faults *faults)
{
    free(faults->first);
}

#include "coord/policy/streams.h"

#include "common/util/text.h"
#include "coord/job/lifecycle.h"
#include "coord/membership/nodes.h"

/* A worker that is starting, or is out of reach for now, may yet bring batches. */
static bool may_come(const struct coord *coord, const struct node *node,
                     const struct worker_heartbeat *worker)
{
    if (worker->gone || node->dismissed || node->state == NODE_LEFT)
        return false;
    if (node->state == NODE_DOWN)
        return !worker->liveness.dry && coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS;
    return !worker->liveness.dry;
}

/* Only a worker that has loaded the state can tell how many steps the epochs have. */
static void refuse_fewer_epochs(struct coord *coord)
{
    struct strbuf reason;
    uint64_t done = coord->change.current.plan.base.step;
    if (coord->job.length == 0 || coord->job.length >= done || job_has_ended(coord->job.outcome))
        return;
    strbuf_set(&reason,
               "its epochs have %" PRIu64 " steps, but the job has done %" PRIu64
               "; ask for more, or start anew with another --dir",
               coord->job.length, done);
    lifecycle_conclude(coord, JOB_FAILED, false, reason.text);
}

void streams_advance(struct coord *coord)
{
    struct streams *streams = &coord->streams;
    bool any_dry = false;
    bool any_flowing = false;
    refuse_fewer_epochs(coord);
    if (!coord->job.record.spec.stream)
        return;
    streams->awaited.text[0] = '\0';
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            bool present = node_is_connected(node) && worker->admitted;
            any_dry |= present && worker->liveness.dry;
            any_flowing |= present && !worker->liveness.dry && !worker->liveness.retiring;
            if (may_come(coord, node, worker))
                strbuf_set(&streams->awaited, "%s.%td", node->name,
                           worker - node->heartbeat->workers);
        }
    }
    bool idle = any_dry && !any_flowing && nodes_have_all_reported(coord);
    if (!idle || !streams->idle)
        streams->idle_since_ms = coord->now_ms;
    streams->idle = idle;
    streams->exhausted = idle && (coord->job.stopping || !text_is_set(streams->awaited.text) ||
                                  context_is_due(coord, streams->idle_since_ms + LONG_DEADLINE_MS));
}

bool streams_explain_wait(const struct coord *coord, struct strbuf *reason)
{
    const struct streams *streams = &coord->streams;
    if (!streams->idle || streams->exhausted)
        return false;
    strbuf_set(reason, "the other streams have run dry; waiting up to %d seconds for %s",
               LONG_DEADLINE_MS / 1000, streams->awaited.text);
    return true;
}

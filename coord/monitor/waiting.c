#include "coord/monitor/waiting.h"

#include "common/util/text.h"
#include "coord/checkpoint/reconcile.h"
#include "coord/checkpoint/schedule.h"
#include "coord/job/kind.h"
#include "coord/membership/generation.h"
#include "coord/membership/nodes.h"
#include "coord/monitor/downloads.h"
#include "coord/monitor/throughput.h"
#include "coord/plan/mode.h"
#include "coord/plan/outcome.h"
#include "coord/policy/admission.h"
#include "coord/policy/maps.h"
#include "coord/policy/streams.h"

enum { GROUP_STALL_MS = 5000 };

/* Names the holder that has been quiet for longest, if any has something to do. */
static bool explain_awaited(const struct coord *coord, struct strbuf *reason)
{
    uint64_t longest_ms = 0;
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            const struct liveness *liveness = &worker->liveness;
            if (!node_is_member(node) || !liveness->awaited ||
                (liveness->dry && liveness->quiet_ms == 0) ||
                liveness->quiet_ms + liveness->away <= longest_ms)
                continue;
            longest_ms = liveness->quiet_ms + liveness->away;
            strbuf_set(reason, "step %" PRIu64 " is waiting for %s.%td%s", coord->job.head,
                       node->name, worker - node->heartbeat->workers,
                       liveness->away ? " to come back to the loop" : "");
        }
    }
    return longest_ms > 0;
}

static bool explain_reduction(const struct coord *coord, struct strbuf *reason)
{
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            if (!node_is_member(node) || !worker->liveness.reducing)
                continue;
            strbuf_set(reason, "step %" PRIu64 " is waiting for NCCL on %s", coord->job.head,
                       node->name);
            return true;
        }
    }
    return false;
}

static void explain_stall(const struct coord *coord, struct strbuf *reason)
{
    const struct plan *plan = &coord->change.current.plan;
    bool loaded = plan->source.shares_count == 0 || coord->job.head > plan->base.step ||
                  nodes_have_applied(coord, plan->base);
    if (maps_explain_wait(coord, reason) || streams_explain_wait(coord, reason) ||
        mode_of_job(coord)->explain_wait(coord, reason) || downloads_explain_wait(coord, reason) ||
        explain_awaited(coord, reason) || explain_reduction(coord, reason))
        return;
    if (loaded && coord->replication.stuck == plan->stop_at && coord->replication.saving == NEVER)
        strbuf_set(reason,
                   "saving the state of step %" PRIu64
                   " fails, and is tried until a disk works; a second Ctrl-C gives it up",
                   coord->job.head);
    else if (loaded && coord->job.head >= plan->stop_at && schedule_lacks_memory(coord))
        strbuf_set(reason,
                   "saving the state of step %" PRIu64
                   " is tried until there is memory for it; a second Ctrl-C gives it up",
                   coord->job.head);
    else if (!loaded || coord->job.head >= plan->stop_at)
        strbuf_set(reason, "%s the state of step %" PRIu64 "; see `paceline events` if it lasts",
                   loaded ? "saving" : "loading", coord->job.head);
    else
        strbuf_set(reason,
                   "step %" PRIu64 " is waiting for the network; check that the nodes can reach "
                   "each other's addresses",
                   coord->job.head);
}

/* A rank beyond a broken link only seems to be late, so the link is named instead. */
static struct strbuf name_awaited(const struct coord *coord, const struct node *node,
                                  const struct group_wait *wait)
{
    struct strbuf text;
    strbuf_set(&text, "%s", text_is_set(wait->awaited) ? wait->awaited : "the data");
    EACH (silent, node->heartbeat, silent_peers) {
        const struct node *peer = nodes_find(coord, silent->incarnation);
        if (peer != NULL && silent->silent_ms >= SILENCE_MS)
            strbuf_set(&text, "the broken link from %s (%s)", peer->name, peer->heartbeat->address);
    }
    return text;
}

/* Names the longest wait in a group. Ranks often wait for a few seconds, as while one evaluates. */
static void explain_groups(const struct coord *coord, struct strbuf *reason)
{
    uint64_t longest_ms = GROUP_STALL_MS;
    EACH (node, &coord->membership, nodes) {
        EACH (worker, node->heartbeat, workers) {
            const struct group_wait *wait = &worker->wait;
            uint64_t ms = wait->ms + (coord->now_ms - node->last_heartbeat_ms);
            /* A later wait must be longer by a heartbeat, so that nearly equal ones do not take
             * turns. */
            if (!node_is_member(node) || wait->ms == 0 || ms < longest_ms)
                continue;
            longest_ms = ms + HEARTBEAT_MS;
            strbuf_set(reason, "%s.%td is waiting for %s in %s", node->name,
                       worker - node->heartbeat->workers, name_awaited(coord, node, wait).text,
                       wait->operation);
        }
    }
}

static void explain_end(const struct coord *coord, struct strbuf *reason)
{
    if (!coord->replication.closed && !reconcile_is_idle(coord))
        strbuf_set(reason, "checking the checkpoints, and completing their copies");
    EACH (node, &coord->membership, nodes)
        EACH (worker, node->heartbeat, workers)
            if (node_is_member(node) && !worker->gone)
                strbuf_set(reason, "waiting for %s.%td to exit", node->name,
                           worker - node->heartbeat->workers);
    if (coord->job.reason != NULL)
        strbuf_set(reason, "%s", coord->job.reason);
}

enum job_state waiting_explain(const struct coord *coord, struct strbuf *reason)
{
    const struct plan *plan = coord->change.phase == PHASE_STORING ? &coord->change.next.plan
                                                                   : &coord->change.current.plan;
    if (job_has_ended(coord->change.current.plan.outcome) && outcome_awaits_shared_dir(coord)) {
        strbuf_set(reason, "copying the last checkpoint to the " SHARED_DIR_NAME);
        return JOB_RUNNING;
    }
    if (job_has_ended(coord->change.current.plan.outcome)) {
        explain_end(coord, reason);
        return coord->job.outcome;
    }
    if (coord->change.waiting_for != NULL &&
        coord->now_ms - coord->change.began_ms > HEARTBEAT_MS) {
        strbuf_set(reason, "%s", coord->change.waiting_for);
        return JOB_WAITING;
    }
    if (plan->shares > 0 && throughput_is_stalled(coord))
        explain_stall(coord, reason);
    if (!job_has_ended(plan->outcome) && generation_explain_wait(coord, reason))
        return JOB_WAITING;
    explain_groups(coord, reason);
    if (reason->text[0] == '\0')
        downloads_explain_stall(coord, reason);
    if (plan->shares > 0 || kind_has_fixed_ranks(coord) || job_has_ended(plan->outcome))
        return JOB_RUNNING;
    struct error why_not;
    if (!coord->job.started && !admission_is_ready(coord, &why_not))
        strbuf_set(reason, "%s", why_not.text);
    else
        strbuf_set(reason, "%s",
                   !coord->job.started && coord->import.waiting_for != NULL
                       ? coord->import.waiting_for
                       : "waiting for a worker to start");
    return JOB_WAITING;
}

#include "coord/policy/leavers.h"

#include "coord/job/kind.h"
#include "coord/membership/nodes.h"
#include "coord/membership/planned.h"

static bool another_stays_with(const struct coord *coord, uint64_t step)
{
    EACH (node, &coord->membership, nodes) {
        for (uint32_t i = 0; node_is_connected(node) && node->state == NODE_UP &&
                             i < node->heartbeat->workers_count;
             i++) {
            const struct worker_heartbeat *worker = &node->heartbeat->workers[i];
            /* The last heartbeat about a holder may be some steps old. */
            bool has_state = lineage_contains(&coord->job.record.lineage, worker->holds) &&
                             (worker->holds.step >= step || planned_has_slots(coord, node, i));
            if (worker->admitted && !worker->liveness.away && !worker->liveness.retiring &&
                (has_state || kind_of_job(coord)->state_on_servers))
                return true;
        }
    }
    return false;
}

/* A worker that leaves gets the servers' state, if there are any. */
static struct state_version state_of(const struct coord *coord,
                                     const struct worker_heartbeat *worker)
{
    return kind_of_job(coord)->state_on_servers
               ? lineage_at(&coord->job.record.lineage, coord->job.head)
               : worker->applied;
}

static bool has_verdict(const struct node *node, const struct worker_heartbeat *worker)
{
    const struct lead_verdict *verdict = &node->leavers.verdicts[worker - node->heartbeat->workers];
    return verdict->serial == worker->securing && verdict->start == worker->start;
}

static bool is_furthest_leaver(const struct coord *coord, const struct node *node, uint64_t step)
{
    EACH (worker, node->heartbeat, workers)
        if (worker->securing != 0 && !has_verdict(node, worker) &&
            state_of(coord, worker).step > step)
            return false;
    return true;
}

/* Of the workers that leave with nobody staying, the first to ask leads. Only a newer state makes
 * another the leader after it. */
static bool grant_lead(struct coord *coord, const struct node *node, uint32_t index, bool is_last)
{
    struct leavers *leavers = &coord->leavers;
    struct state_version state = state_of(coord, &node->heartbeat->workers[index]);
    bool has_it = leavers->leader_node == node->incarnation && leavers->leader_index == index;
    bool is_vacant = leavers->leader_node == 0 || state.step > leavers->led_at.step ||
                     !lineage_contains(&coord->job.record.lineage, leavers->led_at);
    bool leads = is_last && (has_it || is_vacant) && is_furthest_leaver(coord, node, state.step);
    if (leads)
        *leavers = (struct leavers){leavers->left_at, node->incarnation, index, state};
    else if (has_it)
        leavers->leader_node = 0;
    return leads;
}

void leavers_on_heartbeat(struct coord *coord, struct node *node)
{
    EACH (worker, node->heartbeat, workers) {
        if (worker->securing != 0 || worker->liveness.departing)
            coord->leavers.left_at = worker->applied.step;
        if (worker->securing == 0)
            continue;
        struct secure verdict = {worker->securing, (uint32_t)(worker - node->heartbeat->workers),
                                 !another_stays_with(coord, worker->applied.step)};
        /* The broker obeys whichever copy of the verdict arrives first, so they must all agree. */
        struct lead_verdict *lead = &node->leavers.verdicts[verdict.worker];
        if (!has_verdict(node, worker))
            *lead =
                (struct lead_verdict){worker->securing, worker->start,
                                      grant_lead(coord, node, verdict.worker, verdict.must_save)};
        verdict.leader = lead->leads;
        context_send(coord, TO_NODE, node->incarnation,
                     (struct message){MSG_SECURE, .secure = verdict});
    }
}

#include "coord/handlers/shutdown.h"

#include "coord/checkpoint/reconcile.h"
#include "coord/checkpoint/requests.h"
#include "coord/handlers/clients.h"
#include "coord/handlers/reply.h"
#include "coord/job/record.h"
#include "coord/job/store.h"
#include "coord/membership/nodes.h"
#include "coord/plan/outcome.h"

/* Brokers serve each other until no worker is left anywhere. */
static void dismiss_when_done(struct coord *coord)
{
    EACH (node, &coord->membership, nodes) {
        if (!node_is_member(node))
            continue;
        if (node->heartbeat->plan != coord->change.current.plan.number)
            return;
        EACH (worker, node->heartbeat, workers)
            if (!worker->gone)
                return;
    }
    if (!outcome_is_final(coord))
        return;
    reconcile_close(coord);
    requests_drop_pin(coord);
    EACH_WITH_DISK (node, coord) {
        if (node_is_member(node)) {
            nodes_dismiss(node);
            reply_send(coord, node);
        }
    }
}

static void exit_once_stored(struct coord *coord, int status)
{
    if (!coord->shutdown.closing)
        record_revise(coord);
    coord->shutdown.closing = true;
    if (store_is_current(coord)) {
        coord->shutdown.exited = true;
        outbox_do(coord->outbox, DO_EXIT, (uint64_t)status, NULL);
    }
}

void shutdown_resign(struct coord *coord)
{
    if (!coord->shutdown.resigns)
        coord->shutdown.resign_by_ms = coord->now_ms + SILENCE_MS;
    coord->shutdown.resigns = true;
}

/* Nodes that all leave are seen off, since no other would be left to take over. */
static bool may_resign(struct coord *coord)
{
    bool anyone_stays = false;
    bool is_settled = coord->change.phase == PHASE_STEADY;
    EACH (node, &coord->membership, nodes) {
        anyone_stays |= node->state == NODE_UP && node->message != NULL;
        is_settled &= !(node_is_up(node) && node->dismissed);
    }
    return nodes_count_up(coord) == 0 ||
           (anyone_stays && (is_settled || context_is_due(coord, coord->shutdown.resign_by_ms)));
}

void shutdown_advance(struct coord *coord)
{
    coord->shutdown.has_resigned |=
        coord->shutdown.resigns && !job_has_ended(coord->job.outcome) && may_resign(coord);
    if (coord->shutdown.has_resigned) {
        exit_once_stored(coord, 0);
        return;
    }
    if (!job_has_ended(coord->change.current.plan.outcome) || coord->change.phase != PHASE_STEADY)
        return;
    clients_on_end(coord);
    dismiss_when_done(coord);
    if (nodes_count_up(coord) == 0)
        exit_once_stored(coord, coord->job.outcome == JOB_FAILED ? EXIT_FAILED : 0);
}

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

void shutdown_advance(struct coord *coord)
{
    if (!job_has_ended(coord->change.current.plan.outcome) || coord->change.phase != PHASE_STEADY)
        return;
    clients_on_end(coord);
    dismiss_when_done(coord);
    if (nodes_count_up(coord) > 0)
        return;
    if (!coord->shutdown.closing)
        record_revise(coord);
    coord->shutdown.closing = true;
    if (store_is_current(coord)) {
        coord->shutdown.exited = true;
        outbox_do(coord->outbox, DO_EXIT, coord->job.outcome == JOB_FAILED ? EXIT_FAILED : 0, NULL);
    }
}

#include "coord/handlers/persist.h"

#include <stdlib.h>

#include "common/util/xalloc.h"
#include "coord/handlers/reply.h"
#include "coord/job/kind.h"
#include "coord/job/record.h"
#include "coord/job/store.h"
#include "coord/membership/nodes.h"
#include "coord/monitor/status.h"
#include "coord/policy/maps.h"

static bool is_worth_awaiting(const struct coord *coord, const struct node *node,
                              bool awaits_silent)
{
    return node_is_up(node) || node->had_slots ||
           (awaits_silent && node->state == NODE_DOWN &&
            coord->now_ms < node->heard_at_ms + LONG_DEADLINE_MS);
}

void persist_renew_term(struct coord *coord)
{
    if (context_has_place(coord) && store_is_current(coord) && !coord->shutdown.closing &&
        context_is_due(coord, coord->store.sent_at_ms + RENEW_MS))
        record_revise(coord);
}

void persist_if_changed(struct coord *coord)
{
    if (!store_is_due(coord))
        return;
    struct arena *arena = or_abort(arena_new());
    struct status status = status_build(coord, true, arena);
    /* A change that is under way may be waiting for a silent node. */
    bool undecided = coord->change.phase == PHASE_PREPARING || coord->change.phase == PHASE_FENCING;
    /* Without any member, the next coordinator would take this run for one that has ended. */
    bool all_silent = nodes_count_up(coord) == 0 && !job_has_ended(coord->job.outcome);
    /* A silent node may have the last worker that could save the servers' state. */
    bool awaits_silent = undecided || all_silent || kind_of_job(coord)->state_on_servers;
    struct member *members = xcalloc(coord->membership.nodes_count, sizeof *members);
    uint32_t count = 0;
    EACH (node, &coord->membership, nodes)
        if (is_worth_awaiting(coord, node, awaits_silent))
            members[count++] = (struct member){node->name, node->incarnation, node->had_slots};
    store_send(coord, &status, members, count);
    free(members);
    arena_free(arena);
}

void persist_on_stored(struct coord *coord)
{
    bool has_news = store_confirm(coord);
    maps_on_stored(coord);
    if (has_news)
        reply_to_storages(coord, false);
}

/* Nodes that reach the coordinator but not each other. One end of each broken link is excluded
 * from steps, and goes on trying its links until it has heard from every peer. */
#include "coord/core.h"

enum {
    /* A node can speak on a link only once it has the plan. */
    SETTLING_MS = 2 * HEARTBEAT_MS,
    FIRST_WAIT_MS = 1000,
    MOST_DOUBLINGS = 8,
    /* After an exclusion had to be taken back. */
    RETRY_MS = 10000,
};

static bool has_heard_nothing(const struct node *node, const struct node *peer, uint64_t for_ms)
{
    EACH (silent, node->heartbeat, silent_peers)
        if (silent->incarnation == peer->incarnation && silent->silent_ms >= for_ms)
            return true;
    return false;
}

/* How many links of `node` to connected nodes have been silent for this long, in either direction.
 */
static uint32_t count_broken(const struct coord *coord, const struct node *node, uint64_t for_ms,
                             const struct node **example)
{
    uint32_t count = 0;
    EACH (peer, coord, nodes) {
        if (node_is_connected(peer) &&
            (has_heard_nothing(node, peer, for_ms) || has_heard_nothing(peer, node, for_ms))) {
            *example = peer;
            count++;
        }
    }
    return count;
}

/* One more than the furthest step that a worker of the node holds, or 0. */
static uint64_t furthest(const struct coord *coord, const struct node *node)
{
    uint64_t most = 0;
    EACH (worker, node->heartbeat, workers)
        if (lineage_contains(&coord->record.lineage, worker->holds) &&
            !worker_is_absent(worker, patience_ms(coord)))
            most = max_u64(most, worker->holds.step + 1);
    return most;
}

static bool is_dispensable(const struct coord *coord, const struct node *node)
{
    if (coord_is_async(coord))
        return shards_can_spare(coord, node);
    uint64_t own = max_u64(1, furthest(coord, node));
    EACH (other, coord, nodes)
        if (other != node && node_is_connected(other) && furthest(coord, other) >= own)
            return true;
    return false;
}

static uint32_t holders_on(const struct coord *coord, const struct node *node)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < node->heartbeat->workers_count; i++)
        count += coord_is_async(coord) || change_has_slots(coord, node, i);
    return count;
}

/* Each node dials the other, so a break in one direction points to the address at its end. */
static struct strbuf describe_direction(const struct node *one, const struct node *other)
{
    struct strbuf text = {""};
    bool deaf = has_heard_nothing(one, other, 0);
    if (deaf != has_heard_nothing(other, one, 0))
        strbuf_set(&text, " (%s cannot reach %s)", (deaf ? other : one)->name,
                   (deaf ? one : other)->name);
    return text;
}

static void take_exclusions_back(struct coord *coord)
{
    EACH (node, coord, nodes)
        coord->must_change |= node_is_member(node) && node->excluded;
    connectivity_readmit_all(coord);
}

static void exclude_worst(struct coord *coord)
{
    struct node *worst = NULL;
    const struct node *worst_peer = NULL;
    uint32_t most = 0;
    bool any = false;
    EACH (node, coord, nodes) {
        const struct node *peer = NULL;
        if (!node_is_connected(node) || count_broken(coord, node, SILENCE_MS, &peer) == 0)
            continue;
        any = true;
        /* Links that break together do not fall silent at the same moment. */
        uint32_t count = count_broken(coord, node, SILENCE_MS / 2, &(const struct node *){NULL});
        if (count < most || !is_dispensable(coord, node) ||
            (worst != NULL && count == most && holders_on(coord, node) > holders_on(coord, worst)))
            continue;
        worst = node;
        worst_peer = peer;
        most = count;
    }
    /* Neither end can be spared, perhaps because the wrong node is out. */
    if (worst == NULL && any)
        take_exclusions_back(coord);
    if (worst == NULL)
        return;
    worst->excluded = coord->must_change = true;
    worst->excluded_until_ms =
        coord->now_ms + (FIRST_WAIT_MS << min_u64(worst->exclusions++, MOST_DOUBLINGS));
    coord_event(coord, EVENT_NODE_EXCLUDED, worst->name, NULL,
                "the link between %s (%s) and %s (%s) is broken%s, so %s is left out until it "
                "reaches every node; check firewalls and --advertise, or run `paceline doctor`",
                worst->name, worst->heartbeat->address, worst_peer->name,
                worst_peer->heartbeat->address, describe_direction(worst, worst_peer).text,
                worst->name);
}

static bool readmit_one(struct coord *coord)
{
    EACH (node, coord, nodes) {
        const struct node *peer;
        if (!node_is_member(node) || !node->excluded || coord->now_ms < node->excluded_until_ms ||
            count_broken(coord, node, 0, &peer) > 0)
            continue;
        node->excluded = false;
        coord->must_change = true;
        coord_event(coord, EVENT_NODE_JOINED, node->name, NULL, "%s reaches every node again",
                    node->name);
        return true;
    }
    return false;
}

void connectivity_readmit_all(struct coord *coord)
{
    EACH (node, coord, nodes) {
        if (node->excluded)
            coord->connectivity_due_ms = coord->now_ms + RETRY_MS;
        node->excluded = false;
    }
}

void connectivity_advance(struct coord *coord)
{
    const struct plan *plan = &coord->current.plan;
    bool any = false;
    if (coord->phase != PHASE_STEADY || coord->must_change)
        return;
    /* The connected nodes have no workers left, so the excluded ones are the only way on. */
    if (plan->shares == 0 || (coord_is_async(coord) && shards_count_workers(coord) == 0)) {
        take_exclusions_back(coord);
        return;
    }
    if (coord->now_ms <
        max_u64(coord->connectivity_due_ms, coord->current.announced_at_ms + SETTLING_MS))
        return;
    EACH (node, coord, nodes) {
        /* A node that is silent all round is the heartbeat's business. */
        if (node_is_member(node) && (node->heartbeat->plan != plan->number ||
                                     coord->now_ms - node->heard_at_ms > SETTLING_MS))
            return;
        any |= node->excluded || node->heartbeat->silent_peers_count > 0;
    }
    if (any && !readmit_one(coord))
        exclude_worst(coord);
}

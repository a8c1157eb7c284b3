#include "coord/membership/connectivity.h"

#include "common/util/assert.h"
#include "coord/job/events.h"
#include "coord/membership/nodes.h"

enum {
    /* A node can use a link only once it has the plan. */
    SETTLING_MS = 2 * HEARTBEAT_MS,
    FIRST_WAIT_MS = 1000,
    MOST_DOUBLINGS = 8,
    /* No node is excluded for this long after exclusions had to be taken back. */
    RETRY_MS = 10000,
};

static bool has_heard_nothing(const struct node *node, const struct node *peer, uint64_t for_ms)
{
    EACH (silent, node->heartbeat, silent_peers)
        if (silent->incarnation == peer->incarnation && silent->silent_ms >= for_ms)
            return true;
    return false;
}

uint32_t connectivity_count_broken(const struct coord *coord, const struct node *node,
                                   uint64_t for_ms, const struct node **example)
{
    uint32_t count = 0;
    EACH (peer, &coord->membership, nodes) {
        if (node_is_connected(peer) &&
            (has_heard_nothing(node, peer, for_ms) || has_heard_nothing(peer, node, for_ms))) {
            *example = peer;
            count++;
        }
    }
    return count;
}

bool connectivity_needs_review(const struct coord *coord)
{
    bool any = false;
    if (coord->now_ms < max_u64(coord->membership.connectivity_due_ms,
                                coord->change.current.announced_at_ms + SETTLING_MS))
        return false;
    EACH (node, &coord->membership, nodes) {
        /* A node that is silent toward the coordinator too is left to presence.c. */
        if (node_is_member(node) && (node->heartbeat->plan != coord->change.current.plan.number ||
                                     coord->now_ms - node->heard_at_ms > SETTLING_MS))
            return false;
        any |= node->excluded || node->heartbeat->silent_peers_count > 0;
    }
    return any;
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

void connectivity_exclude(struct coord *coord, struct node *node, const struct node *peer)
{
    ASSERT(node_is_connected(node));
    node->excluded = true;
    context_request_change(coord);
    node->excluded_until_ms =
        coord->now_ms + (FIRST_WAIT_MS << min_u64(node->exclusions++, MOST_DOUBLINGS));
    events_emit(coord, EVENT_NODE_EXCLUDED, node->name, NULL,
                "the link between %s (%s) and %s (%s) is broken%s, so %s is left out until it "
                "reaches every node; check firewalls and --advertise, or run `paceline doctor`",
                node->name, node->heartbeat->address, peer->name, peer->heartbeat->address,
                describe_direction(node, peer).text, node->name);
}

bool connectivity_readmit_one(struct coord *coord)
{
    EACH (node, &coord->membership, nodes) {
        const struct node *peer;
        if (!node_is_member(node) || !node->excluded || coord->now_ms < node->excluded_until_ms ||
            connectivity_count_broken(coord, node, 0, &peer) > 0)
            continue;
        node->excluded = false;
        context_request_change(coord);
        events_emit(coord, EVENT_NODE_JOINED, node->name, NULL, "%s reaches every node again",
                    node->name);
        return true;
    }
    return false;
}

void connectivity_readmit_all(struct coord *coord)
{
    EACH (node, &coord->membership, nodes) {
        if (node->excluded)
            coord->membership.connectivity_due_ms = coord->now_ms + RETRY_MS;
        node->excluded = false;
    }
}

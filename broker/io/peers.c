#include "broker/io/peers.h"

#include <stdlib.h>

#include "broker/transport/link.h"
#include "common/net/dns.h"
#include "common/net/inflow.h"
#include "common/os/clock.h"
#include "common/os/log.h"
#include "common/util/xalloc.h"

/* The broker does not at once redial a peer that it hears, even one that cannot hear it. So names
 * are looked up periodically. */
enum { LOOK_UP_MS = 3000 };

/* This is longer than the pause between the messages of an idle link. */
enum { QUIET_MS = 400 };

struct peer_connection {
    struct net_socket *socket;
    struct inflow inflow; /* The peer's connection to us. */
    uint64_t look_at_ms;
};

struct peer {
    uint64_t incarnation, token;
    struct address advertised;
    struct address numeric; /* No host until it is known. */
    uint64_t look_up_at_ms;
    struct lookup *lookup;
    struct peer_connection connections[LINK_CONNECTIONS];
};

static struct peer *find(const struct peers *peers, uint64_t incarnation)
{
    EACH (peer, peers, items)
        if (peer->incarnation == incarnation)
            return peer;
    return NULL;
}

static void dial(const struct peers *peers, struct peer *peer, uint32_t index)
{
    struct net_socket **socket = &peer->connections[index].socket;
    struct error error;
    net_close(*socket);
    *socket = net_dial(peers->net,
                       (struct dial_options){NET_BULK, &peer->numeric, .token = peer->token,
                                             .turn = 1 + index + (uint32_t)(peer - peers->items)},
                       &error);
    if (*socket == NULL)
        log_warning("%s", error.text);
}

static void watch_name(const struct peers *peers, struct peer *peer)
{
    if (lookup_has_moved(&peer->lookup, &peer->numeric))
        for (uint32_t index = 0; index < LINK_CONNECTIONS; index++)
            if (index == MAIN_CONNECTION || peer->connections[index].socket != NULL)
                dial(peers, peer, index);
    if (clock_now_ms() < peer->look_up_at_ms)
        return;
    lookup_begin(&peer->lookup, &peer->advertised);
    peer->look_up_at_ms = clock_now_ms() + LOOK_UP_MS;
}

void peers_connect(struct peers *peers, const struct action *action, uint64_t token)
{
    uint64_t incarnation = action->target;
    struct address advertised;
    struct error error;
    if (!address_parse(action_text(action), &advertised, &error)) {
        log_warning("%s", error.text);
        return;
    }
    struct peer *peer = find(peers, incarnation);
    if (peer == NULL) {
        peer = APPEND(peers, items);
        *peer = (struct peer){incarnation, token, advertised};
        net_expect(peers->endpoint->listener, 2 * peers->items_count + NODE_CONNECTIONS);
    }
    if (address_is_numeric(&advertised))
        peer->numeric = address_seen_from(&advertised, &peers->endpoint->coord);
    else
        watch_name(peers, peer);
    if (peer->numeric.host[0] != '\0')
        dial(peers, peer, action->connection);
}

void peers_hang_up(const struct peers *peers, const struct action *action)
{
    struct peer *peer = find(peers, action->target);
    if (peer == NULL)
        return;
    net_close(peer->connections[action->connection].socket);
    peer->connections[action->connection].socket = NULL;
}

void peers_disconnect(struct peers *peers, uint64_t incarnation)
{
    struct peer *peer = find(peers, incarnation);
    if (peer == NULL)
        return;
    for (uint32_t index = 0; index < LINK_CONNECTIONS; index++)
        net_close(peer->connections[index].socket);
    lookup_drop(&peer->lookup);
    *peer = peers->items[--peers->items_count];
}

void peers_send(const struct peers *peers, const struct action *action)
{
    const struct peer *peer = find(peers, action->target);
    if (peer != NULL && peer->connections[action->connection].socket != NULL)
        net_send(peer->connections[action->connection].socket, action);
}

void peers_on_arrival(struct peers *peers, const struct arrival *arrival)
{
    struct peer *peer = find(peers, arrival->message->envelope.sender);
    if (peer == NULL)
        return;
    struct peer_connection *connection = &peer->connections[arrival->message->envelope.connection];
    inflow_follow(&connection->inflow, arrival->fd);
    connection->look_at_ms = clock_now_ms() + QUIET_MS;
}

bool peers_take_progress(struct peers *peers, uint64_t *incarnation, uint32_t *index)
{
    uint64_t now_ms = clock_now_ms();
    EACH (peer, peers, items) {
        *incarnation = peer->incarnation;
        for (*index = 0; *index < LINK_CONNECTIONS; ++*index) {
            struct peer_connection *connection = &peer->connections[*index];
            if (now_ms < connection->look_at_ms)
                continue;
            connection->look_at_ms = now_ms + QUIET_MS / 2;
            if (inflow_has_moved(&connection->inflow))
                return true;
        }
    }
    return false;
}

void peers_follow_names(struct peers *peers)
{
    EACH (peer, peers, items)
        if (!address_is_numeric(&peer->advertised))
            watch_name(peers, peer);
}

void peers_clear(struct peers *peers)
{
    while (peers->items_count > 0)
        peers_disconnect(peers, peers->items[0].incarnation);
    free(peers->items);
    peers->items = NULL;
}

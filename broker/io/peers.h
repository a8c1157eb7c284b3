/* peers.h: a node's sockets to the other nodes. */
#ifndef PACE_BROKER_IO_PEERS_H
#define PACE_BROKER_IO_PEERS_H

#include "broker/io/endpoint.h"

struct peer;

struct peers {
    struct net *net;
    const struct endpoint *endpoint;
    struct peer *items;
    uint32_t items_count;
};

/* Always makes a new connection. Messages are lost until the peer's name has been resolved. */
void peers_connect(struct peers *peers, const struct action *action, uint64_t token);

void peers_hang_up(const struct peers *peers, const struct action *action);
void peers_disconnect(struct peers *peers, uint64_t incarnation);
void peers_send(const struct peers *peers, const struct action *action);

/* Records on which connection the sender's messages arrive. */
void peers_on_arrival(struct peers *peers, const struct arrival *arrival);

/* Gives the next connection on which bytes are arriving, but no whole message has for a while.
 * Returns false if there is none. */
bool peers_take_progress(struct peers *peers, uint64_t *incarnation, uint32_t *index);

/* Redials the peers whose names now resolve elsewhere. Call it periodically. */
void peers_follow_names(struct peers *peers);

void peers_clear(struct peers *peers);

#endif

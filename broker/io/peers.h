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

/* Always makes a new connection. Until a name has been resolved, what is sent is lost. */
void peers_connect(struct peers *peers, uint64_t incarnation, const char *address, uint64_t token);
void peers_disconnect(struct peers *peers, uint64_t incarnation);
void peers_send(const struct peers *peers, const struct action *action);

/* Notes on which connection the sender's messages come. */
void peers_on_arrival(struct peers *peers, const struct arrival *arrival);

/* A peer that has sent no whole message for a while, but further bytes of one. */
bool peers_take_progress(struct peers *peers, uint64_t *incarnation);

/* Call it now and then: it dials those whose names have turned out to be elsewhere. */
void peers_follow_names(struct peers *peers);

void peers_clear(struct peers *peers);

#endif

/* net.h: the one place where ZeroMQ sockets are made. For daemons and the CLI, never the library.
 *
 * Control sockets are CZMQ's. Bulk sockets are plain libzmq in a context of their own, so that a
 * heartbeat never waits behind tensors. Sending and receiving never block, and any message
 * may be lost. */
#ifndef PACE_COMMON_NET_NET_H
#define PACE_COMMON_NET_NET_H

#include <zmq.h>

#include "common/net/address.h"
#include "common/net/key.h"
#include "common/proto/outbox.h"

enum net_plane { NET_CONTROL, NET_BULK };

struct net;
struct net_socket;

/* Borrows the key. If that is present, every connection but those with a token uses CURVE. */
struct net *net_new(const struct key *key);
bool net_has_key(const struct net *net);

/* Every socket must be closed first. */
void net_free(struct net *net);

/* Addresses are numeric. A port of 0 is replaced with a free one. A bulk listener with a `token`
 * admits those who show it, and encrypts nothing. A net has one listener on each plane at most. */
struct net_socket *net_listen(struct net *net, enum net_plane plane, struct address *address,
                              uint64_t token, struct error *error);

/* How many peers may dial a bulk listener at once. */
void net_expect(struct net_socket *listener, uint32_t callers);

/* Call net_serve_auth() whenever this item is ready, or no caller is admitted. */
zmq_pollitem_t net_auth_item(const struct net_socket *listener);
void net_serve_auth(struct net_socket *listener);

struct dial_options {
    enum net_plane plane;
    const struct address *address;
    uint64_t id;    /* How a control listener knows this caller. */
    uint64_t token; /* The bulk listener's token, or 0. */
    uint32_t turn;  /* If not 0, bulk sockets with consecutive ones get different I/O threads. */
    bool watched;   /* For net_await_handshake(). */
    bool relays;    /* It carries transfers through a control listener; see common/proto/relay.h. */
};

struct net_socket *net_dial(struct net *net, struct dial_options dial_options, struct error *error);

enum handshake { HANDSHAKE_DONE, HANDSHAKE_FAILED, HANDSHAKE_LATE };

/* Blocks. `*fd` is the connection's, and stays libzmq's. */
enum handshake net_await_handshake(struct net_socket *socket, uint64_t deadline_ms, int *fd);

/* Gives queued messages a moment to leave when the socket is closed. */
void net_linger(struct net_socket *socket);

/* Accepts NULL. Drops what is queued. */
void net_close(struct net_socket *socket);

/* For NULL, this and net_auth_item() give one that is never ready. */
zmq_pollitem_t net_poll_item(const struct net_socket *socket);

/* A control listener sends to the action's target. The action's data is lent out, and not
 * copied. */
void net_send(struct net_socket *socket, const struct action *action);
void net_send_message(struct net_socket *socket, uint64_t target, const struct message *message);

struct arrival {
    struct message *message; /* The caller owns it. NULL if it was malformed, as `error` says. */
    uint64_t from;           /* The sender's id, on a control listener. */
    int fd;                  /* Of the connection, on a listener. It stays libzmq's. */
    bool other_version;
    char host[64]; /* The sender's host, if `other_version`. */
    struct error error;
};

/* False if nothing is waiting. */
bool net_receive(struct net_socket *socket, struct arrival *arrival);

/* For a control listener: a caller whose connection has closed. This is only a hint, since the
 * caller may be back already, and a machine that loses power closes nothing. */
bool net_take_hangup(struct net_socket *socket, uint64_t *from);

/* Waits for an item, a signal or the deadline. */
void net_poll(zmq_pollitem_t *items, size_t count, uint64_t deadline_ms);

#endif

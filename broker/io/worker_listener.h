/* worker_listener.h: the Unix socket that workers connect to, and the callers that have yet to send
 * their HELLO. */
#ifndef PACE_BROKER_IO_WORKER_LISTENER_H
#define PACE_BROKER_IO_WORKER_LISTENER_H

#include "common/os/channel.h"

struct worker_listener {
    char name[40]; /* Of the socket. */
    int listener;
    /* A fixed number of places. When all are taken, the oldest caller is dropped. */
    struct channel **callers;
    uint32_t callers_count, next_place;
};

/* Call worker_listener_close() on failure too. */
bool worker_listener_open(struct worker_listener *worker_listener, uint32_t workers,
                          struct error *error);

void worker_listener_close(struct worker_listener *worker_listener);

/* Accepts one connection. Returns NULL if none waits, or else the next place, which has the caller
 * unless that was refused. */
struct channel **worker_listener_accept(struct worker_listener *worker_listener);

/* Once a caller has sent its HELLO, takes it out of its place and returns it, with its messages in
 * `messages`. Otherwise returns NULL. */
struct channel *worker_listener_hear(struct channel **caller, struct message **messages);

/* These send a caller a message or a reason, and close its channel. */
void worker_listener_answer(struct channel *caller, const struct message *message);
void worker_listener_turn_away(struct channel *caller, const char *reason);

#endif

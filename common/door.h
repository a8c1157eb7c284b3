/* door.h: who may connect to a listener, and who has hung up. Only net.c uses it.
 *
 * libzmq lets in anyone who completes a handshake unless it is given a ZAP handler, and it buffers
 * a whole frame even for a caller who has yet to. So the door answers ZAP, and lets only so many
 * connections wait that have delivered no message. A context has one door at most. */
#ifndef PACE_DOOR_H
#define PACE_DOOR_H

#include "common/base.h"

struct door;

/* Call it before the listener binds. A caller must show `credential`: a public key or a password,
 * by the listener's mechanism. */
struct door *door_open(void *context, void *listener, const void *credential, size_t size);

/* Before the listener is closed. Accepts NULL. */
void door_close(struct door *door);

/* How many callers may connect at once, and the port that they dial. */
void door_expect(struct door *door, uint32_t callers, uint16_t port);

/* Readable when door_serve() has work. Nobody gets in until that is called. */
int door_fd(const struct door *door);
void door_serve(struct door *door);

bool door_has_strangers(const struct door *door);

/* A message has come on this connection. Hang-ups are reported unless `id` is 0. */
void door_recognise(struct door *door, int fd, uint64_t id);

bool door_take_hangup(struct door *door, uint64_t *id);

/* A socket on which the chosen events of `socket` arrive. */
void *monitor_open(void *context, void *socket, int events);

/* The next event's kind, or 0. Its value is a descriptor for most. */
int monitor_take(void *monitor, int *value);

void monitor_close(void *monitor, void *socket);

#endif

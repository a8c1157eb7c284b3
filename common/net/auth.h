/* auth.h: authenticates the callers of a listener, and notices hang-ups. Only net.c uses it.
 *
 * Without a ZAP handler, libzmq admits anyone who completes a handshake, and it buffers a whole
 * frame even before that. So this module answers ZAP, and limits the *strangers*: connections that
 * have delivered no message yet. A ZeroMQ context has one struct auth at most. */
#ifndef PACE_COMMON_NET_AUTH_H
#define PACE_COMMON_NET_AUTH_H

#include "common/util/util.h"

struct auth;

/* Call it before the listener binds. A caller must show `credential`: a public key or a password,
 * by the listener's mechanism. */
struct auth *auth_open(void *context, void *listener, const void *credential, size_t size);

/* Before the listener is closed. Accepts NULL. */
void auth_close(struct auth *auth);

/* How many callers may connect at once, and the port that they dial. */
void auth_expect(struct auth *auth, uint32_t callers, uint16_t port);

/* Readable when auth_serve() has work. Nobody gets in until that is called. */
int auth_fd(const struct auth *auth);
void auth_serve(struct auth *auth);

bool auth_has_strangers(const struct auth *auth);

/* Records that a message has come on this connection. Its hang-up is reported unless `id` is 0. */
void auth_recognise(struct auth *auth, int fd, uint64_t id);

bool auth_take_hangup(struct auth *auth, uint64_t *id);

/* A socket on which the chosen events of `socket` arrive. */
void *monitor_open(void *context, void *socket, int events);

/* The next event's kind, or 0. Its value is a descriptor for most. */
int monitor_take(void *monitor, int *value);

void monitor_close(void *monitor, void *socket);

#endif

/* auth.h: who may connect to a listener, and who has hung up. Only net.c uses it.
 *
 * libzmq lets in anyone who completes a handshake unless it is given a ZAP handler, and it buffers
 * a whole frame even for a caller who has yet to. So the auth answers ZAP, and lets only so many
 * connections wait that have delivered no message. A context has one auth at most. */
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

/* A message has come on this connection. Hang-ups are reported unless `id` is 0. */
void auth_recognise(struct auth *auth, int fd, uint64_t id);

bool auth_take_hangup(struct auth *auth, uint64_t *id);

/* A socket on which the chosen events of `socket` arrive. */
void *monitor_open(void *context, void *socket, int events);

/* The next event's kind, or 0. Its value is a descriptor for most. */
int monitor_take(void *monitor, int *value);

void monitor_close(void *monitor, void *socket);

#endif

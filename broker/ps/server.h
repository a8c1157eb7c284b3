/* server.h: a server's side of the protocol: it stages gradients, applies them in the order of
 * their commits, answers pulls, and trades stripes when the plan changes. */
#ifndef PACE_PS_SERVER_H
#define PACE_PS_SERVER_H

#include "broker/context.h"

void staged_free(struct staged *staged);
void server_on_fence(struct server *server);
void server_clear(struct server *server);

/* The caller frees its `staged`. */
struct server_heartbeat server_describe(const struct broker *broker);

void server_on_plan(struct broker *broker);
void server_take(struct broker *broker, const struct incoming_rpc *incoming);

#endif

/* server.h: a parameter server. It stages pushed gradients, applies them in commit order, answers
 * pulls, and moves stripes to other servers when the plan changes. */
#ifndef PACE_BROKER_PS_SERVER_H
#define PACE_BROKER_PS_SERVER_H

#include "broker/context.h"

void staged_free(struct staged *staged);
void server_on_fence(struct server *server);
void server_clear(struct server *server);

/* Returns the server's part of the heartbeat. The caller frees its `staged`. */
struct server_heartbeat server_describe(const struct broker *broker);

void server_on_plan(struct broker *broker);
void server_take(struct broker *broker, const struct incoming_rpc *incoming);

#endif

/* client.h: what a broker does for one of its workers in async mode. It keeps the worker's request
 * until that is answered, and makes it again under each new plan.
 *
 * A worker hears that its push counts only after every server has answered a pull for that commit.
 * So no single loss can take back what a worker has been told. */
#ifndef PACE_PS_CLIENT_H
#define PACE_PS_CLIENT_H

#include "broker/context.h"

void ps_client_on_fence(struct ps_client *ps_client);
void ps_client_abandon(struct broker *broker, struct worker *worker); /* It has left, or died. */
bool ps_client_awaits_worker(
    const struct ps_client *ps_client); /* Whether the next move is the worker's. */
void ps_client_begin_leaving(struct broker *broker, struct worker *worker);

void ps_client_end_leaving(struct broker *broker, struct worker *worker);
bool ps_client_ask_for_save(struct broker *broker,
                            const struct worker *worker); /* False if it cannot. */

/* False for a message that cannot be. */
bool ps_client_on_message(struct broker *broker, struct worker *worker, struct message *message);

void ps_client_take(struct broker *broker, const struct incoming_rpc *incoming);
void ps_client_advance(struct broker *broker, struct worker *worker);

#endif

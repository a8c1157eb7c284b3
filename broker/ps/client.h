/* client.h: the parameter-server client that a broker runs for each worker. It leases a batch,
 * pushes the gradient and pulls the weights. It keeps a request until that is answered, and repeats
 * it under each new plan.
 *
 * A worker hears that its push is committed only after every server has answered a pull for that
 * commit. So the loss of one server cannot take back what a worker has been told. */
#ifndef PACE_BROKER_PS_CLIENT_H
#define PACE_BROKER_PS_CLIENT_H

#include "broker/context.h"

void ps_client_on_fence(struct ps_client *ps_client);

/* Releases the lease and the save of a worker that has left or died. */
void ps_client_abandon(struct broker *broker, struct worker *worker);

/* Whether the broker is waiting for the worker, rather than for the servers. */
bool ps_client_awaits_worker(const struct ps_client *ps_client);

/* These begin and end a leaving worker's request for the servers' state, which it is to save. */
void ps_client_begin_leaving(struct broker *broker, struct worker *worker);
void ps_client_end_leaving(struct broker *broker, struct worker *worker);

/* Asks the sequencer for an exit save. Returns false if there is none to ask. */
bool ps_client_ask_for_save(struct broker *broker, const struct worker *worker);

/* Returns false for a message that violates the protocol. */
bool ps_client_on_message(struct broker *broker, struct worker *worker, struct message *message);

void ps_client_take(struct broker *broker, const struct incoming_rpc *incoming);
void ps_client_advance(struct broker *broker, struct worker *worker);

#endif

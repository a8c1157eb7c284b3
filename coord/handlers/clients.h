/* clients.h: answers the `paceline` commands. `client` is the connection that asked. */
#ifndef PACE_COORD_HANDLERS_CLIENTS_H
#define PACE_COORD_HANDLERS_CLIENTS_H

#include "coord/context.h"

void clients_send_status(struct coord *coord, uint64_t client);

/* Stops the job. The client gets the status now, and again when the job has ended. */
void clients_on_stop(struct coord *coord, uint64_t client);

/* Sends the status to those that wait for the job to stop. */
void clients_on_end(struct coord *coord);

void clients_on_drain(struct coord *coord, const char *name, uint64_t client);

void clients_on_ask_save(struct coord *coord, uint64_t step, uint64_t client);

void clients_on_ask_catalog(struct coord *coord, const struct ask_catalog *ask, uint64_t client);

/* Passes the request on to the node that it is about, which answers with an OUTPUT. */
void clients_on_ask_output(struct coord *coord, struct output request, uint64_t client);

/* Passes the request on to the node that it is about, which answers with a TRACE. */
void clients_on_ask_trace(struct coord *coord, struct trace request, uint64_t client);

void clients_send_cluster_info(struct coord *coord, uint64_t client);

#endif

/* traces.h: a node's timeline for `paceline trace`: on request, and in its folder once it exits. */
#ifndef PACE_BROKER_IO_TRACES_H
#define PACE_BROKER_IO_TRACES_H

#include "broker/broker.h"
#include "common/net/net.h"

void traces_answer(const struct broker *broker, const struct trace *request,
                   struct net_socket *coord);

/* Writes the timeline to the folder, as a TRACE message. A failure harms no job, and is not
 * reported. */
void traces_write_file(const struct broker *broker, const char *dir);

/* Returns NULL if the node has left no trace that this version can read. */
struct message *traces_read(const char *dir);

#endif

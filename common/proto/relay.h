/* relay.h: passing messages through the coordinator's port.
 *
 * A client that exports, and the coordinator's own copy of the checkpoints, cannot count on
 * reaching the nodes or being reached by them. So their transfers go through the coordinator. Each
 * end opens a second connection for that, so that no heartbeat waits behind the data. */
#ifndef PACE_COMMON_PROTO_RELAY_H
#define PACE_COMMON_PROTO_RELAY_H

#include "common/proto/message.h"

/* The id under which the coordinator knows a caller's second connection. */
static inline uint64_t relay_id(uint64_t caller)
{
    return ~caller;
}

/* The connection on which the coordinator passes a message on. A request is small, and takes the
 * first connection, because the node opens the second only in order to answer. */
static inline uint64_t relay_route(const struct message *message)
{
    return message->type == MSG_FETCH ? message->envelope.to : relay_id(message->envelope.to);
}

#endif

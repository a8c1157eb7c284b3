/* mode.h: async mode, which is a sharded parameter server with bounded staleness. A broker has up
 * to three roles, which send each other RPCs (rpc.h):
 *
 * - A client (client.h) for each worker leases batches, pushes gradients and pulls weights.
 * - A server (server.h) stages gradients, and applies them in the order of their commits.
 * - The sequencer (sequencer.h) grants the leases, and commits a push once every server has
 *   staged it. */
#ifndef PACE_BROKER_PS_MODE_H
#define PACE_BROKER_PS_MODE_H

#include "broker/context.h"

extern const struct mode_ops ps_mode;

#endif

/* mode.h: async mode. A broker has up to three parts in it, which send each other RPCs (rpc.c):
 *
 *   - A client (client.c) for each worker leases batches, pushes gradients and pulls weights.
 *   - As a server (server.c) it stages gradients, and applies them as they are committed.
 *   - As the sequencer (sequencer.c) it leases batches out, and commits a push once every server
 * has staged it. */
#ifndef PACE_PS_MODE_H
#define PACE_PS_MODE_H

#include "broker/context.h"

extern const struct mode_ops ps_mode;

#endif

/* sequencer.h: the sequencer, which commits async pushes in one total order, and leases out
 * batches.
 *
 * A push is committed here once every server has staged it, unless it is too stale or its batch is
 * committed already: see commit_or_reject() in sequencer.c. Every server keeps the commit log too
 * (common/proto/commit_log.h), so the sequencer has no state that needs saving.
 *
 * A lease only avoids duplicate work, since any push for an open batch may be committed. The
 * sequencer has no timer: a worker's own broker releases a lease that is overdue. */
#ifndef PACE_BROKER_PS_SEQUENCER_H
#define PACE_BROKER_PS_SEQUENCER_H

#include "broker/context.h"

struct sequencer *sequencer_new(const struct plan *plan);

/* Accepts NULL. */
void sequencer_free(struct sequencer *sequencer);

void sequencer_take(struct broker *broker, const struct incoming_rpc *incoming);

/* Commits or rejects the staged pushes, orders a save that is due, and grants leases. */
void sequencer_advance(struct broker *broker);

#endif

/* sequencer.h: lends out batches, and puts the pushes in order. It has no timer: a worker's own
 * broker says when a batch is overdue. A lease only saves work, since any push for an open batch
 * may be committed. */
#ifndef PACE_PS_SEQUENCER_H
#define PACE_PS_SEQUENCER_H

#include "broker/context.h"

struct sequencer *sequencer_new(const struct plan *plan);
void sequencer_free(struct sequencer *sequencer); /* Accepts NULL. */
void sequencer_take(struct broker *broker, const struct incoming_rpc *incoming);

void sequencer_advance(struct broker *broker);

#endif

/* commit.h: where a checkpoint becomes durable.
 *
 * A save is committed once it is on the current lineage, every holder's fingerprint agrees with it,
 * and each of its shares is on disk with a manifest. It then enters the record, and counts for
 * brokers and clients as soon as that revision is stored. */
#ifndef PACE_COORD_CHECKPOINT_COMMIT_H
#define PACE_COORD_CHECKPOINT_COMMIT_H

#include "coord/checkpoint/replication.h"
#include "coord/context.h"

/* Notes that a save of this step is on its way, so that no recovery point is chosen below it. */
void commit_note_pending(struct coord *coord, uint64_t step);

/* Adds a durable checkpoint to the record. `shortfall` ends the text of its event. */
void commit_checkpoint(struct coord *coord, const struct checkpoint *checkpoint,
                       const char *shortfall);

/* Replicates each save that is not yet committed, and commits those that are durable. */
void commit_advance(const struct pass *pass);

#endif

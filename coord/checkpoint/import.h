/* import.h: takes in checkpoints that the database does not know.
 *
 * The database may be lost or from a backup, the cluster may have only the --checkpoint-dir, or a
 * node may have made an exit save. Those that are complete and further than the record's own are
 * adopted, and a job never starts afresh beside any. */
#ifndef PACE_COORD_CHECKPOINT_IMPORT_H
#define PACE_COORD_CHECKPOINT_IMPORT_H

#include "coord/context.h"

/* Adopts foreign checkpoints before the job starts. Returns false while it must not start, and may
 * fail it. */
bool import_settle(struct coord *coord);

/* Commits the saves of this job that became durable without the coordinator, such as exit saves. */
void import_take_durable(struct coord *coord);

/* Checks that the checkpoint which is about to be adopted fits the workers' spec. */
void import_on_manifest(struct coord *coord, const struct manifest_info *manifest);

/* Warns once if a node holds checkpoints that the running job does not use. */
void import_warn_of_foreign(struct coord *coord, struct node *node);

void import_clear(struct import *import);

#endif

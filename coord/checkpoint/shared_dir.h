/* shared_dir.h: which node writes the --checkpoint-dir, and whether the nodes really share it.
 *
 * One node, the writer, writes all of it. A folder that only the writer sees would be lost with
 * that node, so at the start each node leaves a mark there and looks for the others' marks. */
#ifndef PACE_COORD_CHECKPOINT_SHARED_DIR_H
#define PACE_COORD_CHECKPOINT_SHARED_DIR_H

#include "coord/context.h"

/* Until a writer is chosen, as after a restart, a node that has the shared dir open goes on writing
 * it. */
bool shared_dir_is_written_by(const struct coord *coord, const struct node *node);

bool shared_dir_is_bucket(const struct coord *coord);

/* The mark that each node is to leave. It has no path once the check is over. */
struct shared_dir_mark shared_dir_mark(const struct coord *coord);

/* Whether the check has come far enough for the job to start. */
bool shared_dir_is_checked(const struct coord *coord, struct error *why_not);

/* Checks the sharing, and chooses the writer. Returns a node that has just become it, or NULL. */
const struct node *shared_dir_advance(struct coord *coord);

#endif

/* archive.h: the broker that keeps a whole copy of each checkpoint on the coordinator's machine.
 *
 * The archive has no workers and is in no plan. checkpoint/ treats it as one more node with a disk,
 * and no other folder sees it. io/archiver.h runs its process. */
#ifndef PACE_COORD_MEMBERSHIP_ARCHIVE_H
#define PACE_COORD_MEMBERSHIP_ARCHIVE_H

#include "coord/context.h"

void archive_init(struct coord *coord);

/* Keeps the archive's heartbeat. Returns false if it is stale or not credible. */
bool archive_on_heartbeat(struct coord *coord, struct message *message);

/* Marks the archive as down if it has been silent. Returns whether it did so now. */
bool archive_expire(struct coord *coord);

/* Whether the archive is down, but is still waited for. */
bool archive_is_expected(const struct coord *coord);

/* Returns NULL unless it has been down for too long. */
const char *archive_problem(const struct coord *coord);

#endif

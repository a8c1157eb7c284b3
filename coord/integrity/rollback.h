/* rollback.h: goes back to the newest checkpoint when the states since then are corrupt.
 *
 * A hardware fault does not come again, and a fault of the program does. So the job tries the same
 * steps once more, with closer checks, and fails if it meets the same fault. That also goes for
 * weights that are not finite, since one corrupt replica can make them so everywhere. */
#ifndef PACE_COORD_INTEGRITY_ROLLBACK_H
#define PACE_COORD_INTEGRITY_ROLLBACK_H

#include "coord/context.h"

/* A difference between replicas that is more than rounding. */
struct damage {
    uint64_t step;
    struct range entries;
    const char *text; /* Who differs, and in what. */
};

void rollback_init(struct coord *coord);

/* Rules out every state since the newest checkpoint. The job cannot succeed until it has moved on
 * from that checkpoint again. */
void rollback_distrust(struct coord *coord);

/* Goes back, or fails the job if the damage has come again or the steps cannot be repeated. */
void rollback_on_damage(struct coord *coord, const struct damage *damage);

/* Notes a gradient that was not finite. Returns whether the state should be saved now, because only
 * a save shows what that gradient has done to the servers. */
bool rollback_on_bad_gradient(struct coord *coord, uint64_t step);

/* Notes that a checkpoint has been committed, which shows the state up to there to be intact. */
void rollback_on_commit(struct coord *coord);

/* Goes back to find the first step whose weights were not finite, or fails the job. */
void rollback_on_not_finite(struct coord *coord, const struct node *node,
                            const struct fingerprint *fingerprint);

#endif

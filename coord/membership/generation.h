/* generation.h: gang restarts for jobs of fixed ranks.
 *
 * The workers of such a job use a group or MASTER_PORT, and no step loop, so they cannot go on
 * without one of them. When a rank is lost the generation is over: every worker is ended, and once
 * none runs and each rank has a node again, all are started together. */
#ifndef PACE_COORD_MEMBERSHIP_GENERATION_H
#define PACE_COORD_MEMBERSHIP_GENERATION_H

#include "coord/context.h"

void generation_free_texts(struct generation_state *generation);

void generation_on_heartbeat(struct coord *coord, const struct node *node);

/* Whether a restart is under way, so that workers which are gone will be back. */
bool generation_is_changing(const struct coord *coord);

/* Ends a generation that has lost a rank, or begins the next. Returns whether it did either. */
bool generation_advance(struct coord *coord);

/* Says what the next generation waits for. Returns false unless this one is over. */
bool generation_explain_wait(const struct coord *coord, struct strbuf *reason);

#endif

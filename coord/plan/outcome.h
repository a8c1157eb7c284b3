/* outcome.h: decides whether a job that has ended counts as a success. It does only if its last
 * state is in a committed checkpoint, and in the --checkpoint-dir if it has one. */
#ifndef PACE_COORD_PLAN_OUTCOME_H
#define PACE_COORD_PLAN_OUTCOME_H

#include "coord/context.h"

/* Has a stop fail if the new plan gives up steps, since a job that is stopping will not do them
 * again. */
void outcome_on_plan(struct coord *coord, uint64_t base_step, bool is_live);

/* Turns a stop that has lost work into a failure, before the plan that announces it. */
void outcome_review(struct coord *coord);

/* Whether the job has ended, and its last checkpoint has yet to reach the shared dir. */
bool outcome_awaits_shared_dir(const struct coord *coord);

/* Once the workers have gone: whether nothing can change the outcome any more, so that the nodes
 * may go. It may fail the job. */
bool outcome_is_final(struct coord *coord);

#endif

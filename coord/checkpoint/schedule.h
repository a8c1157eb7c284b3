/* schedule.h: when to save. Brokers save every so many steps on their own. Any other save takes a
 * plan that names its step. */
#ifndef PACE_COORD_CHECKPOINT_SCHEDULE_H
#define PACE_COORD_CHECKPOINT_SCHEDULE_H

#include "coord/context.h"

void schedule_init(struct coord *coord);

/* Asks for a checkpoint of this step or a later one. */
void schedule_ask(struct coord *coord, uint64_t step);

/* Halves the rate of saves for all nodes when one cannot keep up. If each skipped by itself, they
 * might never all write their shares of the same step. */
void schedule_on_heartbeat(struct coord *coord, const struct node *node);

void schedule_on_commit(struct coord *coord);

/* Why some node could not copy its last share, or NULL. */
const char *schedule_memory_problem(const struct coord *coord);

/* Whether a save under the current plan was skipped for lack of memory. */
bool schedule_lacks_memory(const struct coord *coord);

/* Whether it takes a new plan to order a save, or to change their rate. */
bool schedule_needs_change(struct coord *coord);

/* Sets when a new plan saves. `save_lost` says that a save under the old plan may not complete. */
void schedule_fill(struct coord *coord, struct plan *plan, bool save_lost);

/* Whether a timed save is about to be due, so that workers should prepare their memory for it. */
bool schedule_save_is_near(const struct coord *coord);

#endif

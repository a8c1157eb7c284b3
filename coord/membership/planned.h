/* planned.h: what a plan says of the nodes and their workers. */
#ifndef PACE_COORD_MEMBERSHIP_PLANNED_H
#define PACE_COORD_MEMBERSHIP_PLANNED_H

#include "coord/context.h"

/* Counts the workers that have slots. */
uint32_t planned_holders(const struct plan *plan);

/* Counts the workers that train under the plan. With servers, that is every admitted one. */
uint32_t planned_count_workers(const struct coord *coord, const struct plan *plan);

/* Returns NULL if the node is not in the plan. The plan must be this coordinator's, whose nodes are
 * sorted by name. */
const struct plan_node *planned_node(const struct plan *plan, const char *name,
                                     uint64_t incarnation);

/* Returns NULL if `node` is NULL, or if the plan is about another start of the worker. */
const struct plan_worker *planned_worker(const struct plan_node *node, uint32_t index,
                                         uint32_t start);

/* What the current plan says of a worker as it is now, or NULL. */
const struct plan_worker *planned_current_worker(const struct coord *coord, const struct node *node,
                                                 uint32_t index);

/* Whether the worker has slots in the current plan. */
bool planned_has_slots(const struct coord *coord, const struct node *node, uint32_t index);

/* Notes which nodes have the state under a new plan, so that they are waited for if they fall
 * silent. */
void planned_note_holders(struct coord *coord, const struct plan *plan);

#endif

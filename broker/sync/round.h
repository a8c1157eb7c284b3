/* round.h: a node's local steps; see common/proto/local.h.
 *
 * A round begins with all of the node's holders as its *members*, among which the node's slots are
 * dealt. One that drops out leaves its slots to the others, who finish the step and then merge. */
#ifndef PACE_BROKER_SYNC_ROUND_H
#define PACE_BROKER_SYNC_ROUND_H

#include "broker/context.h"

/* Takes the results of local steps and merges. It comes before the sessions advance. */
void round_take_results(struct broker *broker);

/* Begins rounds, steps and merges. It comes after the sessions have been given their results. */
void round_advance(struct broker *broker);

/* Gives the members the sum of the open step. */
void round_finish_step(struct broker *broker, struct span data, struct span rows, bool on_gpu);

void round_on_ask(struct worker *worker, const struct ask_merge *ask);
void round_on_stop(struct worker *worker);

/* Whether the worker has slots of the open step that it has yet to deliver. */
bool round_awaits_slots(const struct broker *broker, const struct worker *worker);

/* Whether the coordinator is not yet to hear of leavers, so that their steps are merged first. */
bool round_holds_leavers(const struct broker *broker);

#endif

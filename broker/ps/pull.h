/* pull.h: collects the servers' answers to a pull, and gives them to the worker all at once. So a
 * change of plan never leaves a worker with half of one. */
#ifndef PACE_PS_PULL_H
#define PACE_PS_PULL_H

#include "broker/context.h"

void pull_clear(struct pull *pull);
void pull_begin(struct broker *broker, struct worker *worker, uint64_t least_step);
void pull_take(struct broker *broker, struct pull *pull, const struct incoming_rpc *incoming);
bool pull_is_complete(const struct broker *broker, const struct pull *pull);

/* Gives it to the worker. With a save, as the order to make that. */
void pull_hand_over(struct broker *broker, struct worker *worker, struct share_id save);

#endif

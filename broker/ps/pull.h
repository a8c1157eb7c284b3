/* pull.h: a client's pull of weights. It collects every server's answer, and gives them to the
 * worker at once, so that a change of plan never leaves a worker with half a pull. */
#ifndef PACE_BROKER_PS_PULL_H
#define PACE_BROKER_PS_PULL_H

#include "broker/context.h"

void pull_clear(struct pull *pull);

/* Asks every server for weights that include at least `least_step` commits. */
void pull_begin(struct broker *broker, struct worker *worker, uint64_t least_step);

void pull_take(struct broker *broker, struct pull *pull, const struct incoming_rpc *incoming);
bool pull_is_complete(const struct broker *broker, const struct pull *pull);

/* Gives a complete pull to the worker. A pull of the whole state goes with the order to make
 * `save`. */
void pull_deliver(struct broker *broker, struct worker *worker, struct share_id save);

#endif

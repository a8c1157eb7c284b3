/* generation.h: the node's side of a restart generation. As under torchrun, workers with fixed
 * ranks are started together, and one death restarts them all. See
 * coord/membership/generation.c. */
#ifndef PACE_BROKER_WORKERS_GENERATION_H
#define PACE_BROKER_WORKERS_GENERATION_H

#include "broker/context.h"

const struct rank_table *generation_rank_table(const struct broker *broker);

/* Records that a worker depends on its rank, by a process group or by the MASTER_PORT. */
void generation_fix_ranks(struct broker *broker);

/* Whether all workers must be restarted together. */
bool broker_has_fixed_ranks(const struct broker *broker);

/* Whether none of the node's workers is running. */
bool generation_is_idle(const struct broker *broker);

void generation_on_death(struct broker *broker, struct first_failure first_failure);
void generation_describe(const struct broker *broker, struct heartbeat *heartbeat);
void generation_clear(struct broker *broker);
void generation_begin(struct broker *broker, const struct generation_facts *next);

/* Takes the coordinator's facts. Returns true if they end this node's generation. */
bool generation_follow(struct broker *broker, const struct generation_facts *facts);

/* Takes the node's ranks from a heartbeat reply. Returns true if that has a new rank table. */
bool generation_take_ranks(struct broker *broker, struct message *reply);

#endif

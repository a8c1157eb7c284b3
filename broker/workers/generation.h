/* generation.h: the node's side of a round, in which all workers are started together; see
 * coord/membership/generation.c. */
#ifndef PACE_WORKERS_GENERATION_H
#define PACE_WORKERS_GENERATION_H

#include "broker/context.h"

const struct rank_table *generation_rank_table(const struct broker *broker);
void generation_fix_ranks(struct broker *broker);

/* Whether all workers must be restarted together. */
bool broker_has_fixed_ranks(const struct broker *broker);

bool generation_is_idle(const struct broker *broker);
void generation_on_death(struct broker *broker, struct first_failure first_failure);
void generation_describe(const struct broker *broker, struct heartbeat *heartbeat);
void generation_clear(struct broker *broker);
void generation_begin(struct broker *broker, const struct generation_facts *next);

/* Returns whether the facts end this node's generation. */
bool generation_follow(struct broker *broker, const struct generation_facts *facts);

/* Returns whether the reply has a new rank table. */
bool generation_take_ranks(struct broker *broker, struct message *reply);

#endif

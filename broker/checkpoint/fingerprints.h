/* fingerprints.h: ordering the workers' fingerprints, and keeping them until the coordinator has
 * them. */
#ifndef PACE_CHECKPOINT_FINGERPRINTS_H
#define PACE_CHECKPOINT_FINGERPRINTS_H

#include "broker/context.h"

struct check_order fingerprints_order(const struct broker *broker, const struct worker *worker,
                                      enum check_kind kind); /* For the state that it holds. */
void fingerprints_ask(struct broker *broker, struct worker *worker, enum check_kind kind);

void fingerprints_ask_if_due(struct broker *broker,
                             struct worker *worker); /* Asks for any that is due. */
void fingerprints_add(struct broker *broker, struct worker *worker, struct message *message);

void fingerprints_on_reply(struct broker *broker, bool new_coordinator);
void fingerprints_describe(struct broker *broker, struct heartbeat *heartbeat);
void fingerprints_clear(struct broker *broker);
void fingerprints_on_not_finite(struct broker *broker, struct worker *worker,
                                const struct not_finite *news);
void fingerprints_on_load(struct worker *worker);

#endif

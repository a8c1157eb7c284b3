/* fingerprints.h: the node's part in detecting replicas that diverge. It orders hashes of the
 * workers' states (common/proto/fingerprint.h), and keeps them until the coordinator has them. */
#ifndef PACE_BROKER_CHECKPOINT_FINGERPRINTS_H
#define PACE_BROKER_CHECKPOINT_FINGERPRINTS_H

#include "broker/context.h"

/* Returns the order for a fingerprint of the state that the worker holds. It sends nothing. */
struct check_order fingerprints_order(const struct broker *broker, const struct worker *worker,
                                      enum check_kind kind);

void fingerprints_ask(struct broker *broker, struct worker *worker, enum check_kind kind);
void fingerprints_ask_if_due(struct broker *broker, struct worker *worker);
void fingerprints_add(struct broker *broker, struct worker *worker, struct message *message);

void fingerprints_on_reply(struct broker *broker, bool new_coordinator);
void fingerprints_describe(struct broker *broker, struct heartbeat *heartbeat);
void fingerprints_clear(struct broker *broker);
void fingerprints_on_not_finite(struct broker *broker, struct worker *worker,
                                const struct not_finite *gradient);
void fingerprints_on_load(struct worker *worker);

#endif

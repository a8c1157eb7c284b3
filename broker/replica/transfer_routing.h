/* transfer_routing.h: runs the broker's fetches and uploads (broker/transport/transfer.h). Each
 * uses the direct link to a node of the plan, or else one that the coordinator relays. */
#ifndef PACE_BROKER_REPLICA_TRANSFER_ROUTING_H
#define PACE_BROKER_REPLICA_TRANSFER_ROUTING_H

#include "broker/context.h"

void transfers_start(struct broker *broker, struct transfer *transfer, uint64_t peer,
                     struct fetch fetch);
void transfers_drive(struct broker *broker, struct transfer *transfer);
void transfers_on_fetch(struct broker *broker, uint64_t peer, const struct fetch *fetch);

/* Takes the envelope of a relayed message. Returns its link, or NULL. */
struct link *transfers_hear_relayed(struct broker *broker, const struct message *message);

/* Advances the uploads. The owner of each fetch calls transfers_drive(). */
void transfers_advance(struct broker *broker);

void transfers_clear(struct broker *broker);

#endif

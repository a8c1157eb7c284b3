/* transfers.h: the broker's transfers in both directions, and the link that each takes: that of the
 * plan, or one through the coordinator. */
#ifndef PACE_REPLICA_TRANSFERS_H
#define PACE_REPLICA_TRANSFERS_H

#include "broker/context.h"

void transfers_start(struct broker *broker, struct transfer *transfer, uint64_t peer,
                     struct fetch fetch);
void transfers_drive(struct broker *broker, struct transfer *transfer);
void transfers_on_fetch(struct broker *broker, uint64_t peer, const struct fetch *fetch);

/* Takes the envelope of a message that has come through the coordinator. Returns its link, or NULL.
 */
struct link *transfers_hear_relayed(struct broker *broker, const struct message *message);

void transfers_advance(struct broker *broker); /* The uploads. */
void transfers_clear(struct broker *broker);

#endif

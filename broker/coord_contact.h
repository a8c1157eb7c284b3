/* coord_contact.h: which coordinator the node of a job in a place follows, and what it can say of
 * that one's health. coord/election/election.h decides on it. */
#ifndef PACE_BROKER_COORD_CONTACT_H
#define PACE_BROKER_COORD_CONTACT_H

#include "broker/context.h"

void coord_contact_follow(struct broker *broker, const struct term *term);

/* Whether a message is from the coordinator that the node follows. Any other is a deposed one's, or
 * another job's that has come to the same address. */
bool coord_contact_accepts(struct broker *broker, const struct message *message);

/* Has the envelopes to peers say whether this node hears its coordinator. */
void coord_contact_advance(struct broker *broker);

struct coord_contact coord_contact_describe(const struct broker *broker);

#endif

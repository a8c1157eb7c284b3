/* p2p.h: point-to-point sends and receives, by a rendezvous protocol. A send is offered first, and
 * its data leaves once a receive has accepted it. So no broker buffers data that nobody has asked
 * for. */
#ifndef PACE_BROKER_COLLECTIVE_P2P_H
#define PACE_BROKER_COLLECTIVE_P2P_H

#include "broker/collective/group_state.h"

void p2p_submit(struct broker *broker, struct group *group, uint32_t member,
                const struct message *message, struct task task);
void p2p_on_packet(struct broker *broker, struct group *group, const struct packet *packet,
                   struct span data);
void p2p_on_confirmed(struct broker *broker, struct group *group, const struct packet *header);
void p2p_advance(struct broker *broker, struct group *group);
void p2p_clear(struct broker *broker, struct group *group, const char *reason);

#endif

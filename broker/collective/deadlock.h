/* deadlock.h: finds two ranks that wait for each other, as when one calls send and the other
 * allreduce. It also tells the status who waits for whom.
 *
 * A stuck rank's broker asks the brokers of the ranks that it waits for. Packets keep their order,
 * so each side judges with all of the other's calls in hand, and a slow link cannot cause a false
 * alarm. */
#ifndef PACE_BROKER_COLLECTIVE_DEADLOCK_H
#define PACE_BROKER_COLLECTIVE_DEADLOCK_H

#include "broker/collective/group_state.h"

struct group_wait deadlock_describe_wait(const struct broker *broker, const struct worker *worker,
                                         struct arena *arena);
void deadlock_advance(struct broker *broker, struct worker *worker);
void deadlock_on_packet(struct broker *broker, uint32_t peer_index, const struct packet *packet);

#endif

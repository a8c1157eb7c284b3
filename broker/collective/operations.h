/* operations.h: the collectives of a process group. None ends before all members' calls are known
 * to agree.
 *
 * A collective that reduces is one allreduce, which starts before that check so that the check
 * costs no time. The others, such as broadcast and all-gather, send payloads straight from node to
 * node. */
#ifndef PACE_BROKER_COLLECTIVE_OPERATIONS_H
#define PACE_BROKER_COLLECTIVE_OPERATIONS_H

#include "broker/collective/group_state.h"

void collective_submit(struct broker *broker, struct group *group, uint32_t member,
                       const struct message *message, struct task task);
void collective_on_calls(struct broker *broker, struct group *group, uint32_t peer_index,
                         const struct packet *packet);

/* Sends the other nodes any local calls that have been held back for batching. */
void collective_tell_calls(struct broker *broker, struct group *group);

void collective_on_data(struct broker *broker, struct group *group, const struct packet *packet,
                        struct span data);

/* A payload of ours has reached its receiver. */
void collective_on_confirmed(struct group *group, const struct packet *header);

void collective_clear(struct broker *broker, struct group *group, const char *reason);
void collective_advance(struct broker *broker, struct group *group);

#endif

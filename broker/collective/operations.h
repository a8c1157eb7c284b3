/* operations.h: operations of a whole group. None ends before all calls are known to agree. A
 * reduction is one allreduce, which starts before that so that agreeing costs no time. A move is
 * payloads. */
#ifndef PACE_COLLECTIVE_OPERATIONS_H
#define PACE_COLLECTIVE_OPERATIONS_H

#include "broker/collective/group_state.h"

void collective_submit(struct broker *broker, struct group *group, uint32_t member,
                       const struct message *message, struct task task);
void collective_on_calls(struct broker *broker, struct group *group, uint32_t peer_index,
                         const struct packet *packet);
void collective_tell_calls(struct broker *broker, struct group *group); /* Any held back. */
void collective_on_data(struct broker *broker, struct group *group, const struct packet *packet,
                        struct span data);

void collective_on_confirmed(struct group *group, const struct packet *header);
void collective_clear(struct broker *broker, struct group *group, const char *reason);
void collective_advance(struct broker *broker, struct group *group);

#endif

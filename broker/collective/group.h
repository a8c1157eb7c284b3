/* group.h: a broker's side of one process group: its members and their nodes, who has left, and how
 * it fails. */
#ifndef PACE_BROKER_COLLECTIVE_GROUP_H
#define PACE_BROKER_COLLECTIVE_GROUP_H

#include "broker/collective/group_state.h"

/* Returns NULL unless the ranks are distinct and valid, and one of them is on this node. */
struct group *group_new(struct broker *broker, uint64_t id, const uint64_t *ranks, uint32_t count);

/* Fails the group's remaining tasks with `reason`. */
void group_free(struct broker *broker, struct group *group, const char *reason);

/* Sends a packet to each node of the group, and to this one only if `own_too`. */
void group_tell(struct broker *broker, const struct group *group, struct packet packet,
                bool own_too);

/* Returns a rank's index in the group, or NO_MEMBER. */
uint32_t group_member_of(const struct group *group, uint32_t rank);

/* Fails the group for every member, and for good. */
void group_fail(struct broker *broker, struct group *group, const char *reason);

void group_fail_on_disagreement(struct broker *broker, struct group *group, const char *what,
                                const struct member_call *one, const struct member_call *other);
struct strbuf group_explain_absence(const struct broker *broker, const struct group *group,
                                    const struct call *call, uint32_t member);
void group_leave(struct broker *broker, struct group *group, uint32_t member);

/* Copies a fragment of a result of `size` bytes. Without memory, the group fails. */
void group_fill(struct broker *broker, struct group *group, struct reassembly *reassembly,
                uint64_t size, uint64_t offset, struct span fragment);

void group_on_packet(struct broker *broker, struct group *group, uint32_t peer_index,
                     const struct packet *packet, struct span data);

/* It may free the group. */
void group_advance(struct broker *broker, struct group *group);

#endif

/* mode.h: process groups, which give a program collectives and point-to-point messages. Their ranks
 * are fixed for a generation, and when one rank dies, every group fails. */
#ifndef PACE_BROKER_COLLECTIVE_MODE_H
#define PACE_BROKER_COLLECTIVE_MODE_H

#include "broker/collective/group_state.h"

extern const struct mode_ops collective_mode;

/* Takes the generation and the ranks from a heartbeat reply. */
void collective_follow_generation(struct broker *broker, struct message *message);

#endif

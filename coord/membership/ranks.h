/* ranks.h: numbers the workers.
 *
 * A node keeps its ranks while it is up, and a newcomer takes over those of a node that has gone.
 * Where the ranks are fixed, a newcomer is a spare until then. Brokers repeat their ranks in each
 * heartbeat, so nothing is stored. */
#ifndef PACE_COORD_MEMBERSHIP_RANKS_H
#define PACE_COORD_MEMBERSHIP_RANKS_H

#include "coord/context.h"

/* Learns the ranks that an earlier coordinator gave the node. */
void ranks_on_heartbeat(struct coord *coord, struct node *node);

/* Gives spares the ranks that no node has, between two generations. */
void ranks_fill_vacancies(struct coord *coord);

/* Gives ranks to the nodes that have none. Returns whether the rank table has changed. */
bool ranks_advance(struct coord *coord);

/* The table is empty until every node has reported. The caller frees its nodes. */
struct rank_table ranks_build_table(const struct coord *coord);

#endif

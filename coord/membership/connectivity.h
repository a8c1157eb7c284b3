/* connectivity.h: network partitions: nodes that reach the coordinator, but not each other.
 *
 * One end of each broken link is excluded from steps. It keeps trying its links, and is readmitted
 * once it has heard from every peer. plan/exclusion.h chooses the end. */
#ifndef PACE_COORD_MEMBERSHIP_CONNECTIVITY_H
#define PACE_COORD_MEMBERSHIP_CONNECTIVITY_H

#include "coord/context.h"

/* Counts the node's links to connected nodes that have been silent for this long, in either
 * direction. If there are any, `example` is set to one of the peers. */
uint32_t connectivity_count_broken(const struct coord *coord, const struct node *node,
                                   uint64_t for_ms, const struct node **example);

/* Whether some link is silent or some node excluded, and the heartbeats are fresh enough to act
 * on. */
bool connectivity_needs_review(const struct coord *coord);

/* Excludes a node for its broken link to `peer`. Each exclusion lasts twice as long as the last. */
void connectivity_exclude(struct coord *coord, struct node *node, const struct node *peer);

/* Readmits one node whose links all work again. Returns whether there was one. */
bool connectivity_readmit_one(struct coord *coord);

/* Takes back every exclusion, whatever the links do. It asks for no change of plan. */
void connectivity_readmit_all(struct coord *coord);

#endif

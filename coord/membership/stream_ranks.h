/* stream_ranks.h: the ranks of a job in which each worker reads its own stream.
 *
 * Their number is fixed once a worker has been accepted, and no two nodes have the same. Any
 * further node is a spare, until it can take the place of one that has gone. */
#ifndef PACE_COORD_MEMBERSHIP_STREAM_RANKS_H
#define PACE_COORD_MEMBERSHIP_STREAM_RANKS_H

#include "coord/context.h"

/* 0 for any other job. */
uint32_t stream_ranks_count(const struct coord *coord);

bool stream_ranks_is_spare(const struct coord *coord, const struct node *node);

/* Whether the node has heard of its ranks, and so has no worker with another. */
bool stream_ranks_are_known_to(const struct coord *coord, const struct node *node);

/* A node that is down keeps its ranks until a plan has done without its state. */
bool stream_ranks_are_held_by(const struct coord *coord, const struct node *node);

/* How many ranks belong to nodes that are up. */
uint32_t stream_ranks_filled(const struct coord *coord);

/* Returns whether any node's ranks have changed. */
bool stream_ranks_advance(struct coord *coord);

#endif

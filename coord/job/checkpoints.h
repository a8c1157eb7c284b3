/* checkpoints.h: the record's list of committed checkpoints, oldest first.
 *
 * Nodes prune only by a list that has been stored. checkpoint/commit.h decides what enters the
 * list. The members of a checkpoint that are not stored are written by checkpoint/placements.c. */
#ifndef PACE_COORD_JOB_CHECKPOINTS_H
#define PACE_COORD_JOB_CHECKPOINTS_H

#include "coord/context.h"

/* Returns NULL if there is none. */
const struct checkpoint *checkpoints_newest(const struct coord *coord);

/* The newest that has a copy of every share, or NULL. */
const struct checkpoint *checkpoints_newest_whole(const struct coord *coord);

/* The step of the newest whole checkpoint, or 0. */
uint64_t checkpoints_saved_step(const struct coord *coord);

void checkpoints_free_placements(struct checkpoint *checkpoint);

/* Moves the placements of `found` to one of the list. Revises the record if they have `changed`. */
void checkpoints_set_placements(struct coord *coord, struct checkpoint *checkpoint,
                                const struct checkpoint *found, bool changed);

/* Removes one of the list, and revises the record. */
void checkpoints_drop(struct coord *coord, const struct checkpoint *checkpoint);

void checkpoints_clear(struct coord *coord);

/* Removes those above a recovery point. The caller revises the record. */
void checkpoints_withdraw_above(struct coord *coord, uint64_t step);

/* Appends a copy, and returns it. It replaces any of the same or a later step, since a change of
 * plan can save one state twice. The caller revises the record. */
struct checkpoint *checkpoints_append(struct coord *coord, const struct checkpoint *checkpoint);

/* Drops all but --keep of them: first those that lack a share, and then the oldest. */
void checkpoints_trim(struct coord *coord);

#endif

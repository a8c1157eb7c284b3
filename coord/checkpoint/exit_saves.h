/* exit_saves.h: compares the exit saves that different nodes made of the same state.
 *
 * Nodes that saved and left while no coordinator ran took their fingerprints with them, but not
 * their files. Where replicas should be equal to the bit, files that differ show damage. */
#ifndef PACE_COORD_CHECKPOINT_EXIT_SAVES_H
#define PACE_COORD_CHECKPOINT_EXIT_SAVES_H

#include "coord/context.h"

/* Drops the suspect exit saves and rolls the job back, if two files of one share differ. */
void exit_saves_compare(struct coord *coord);

#endif

/* runs.h: run ids. Each start of a job saves under an id of its own, and the record remembers the
 * previous ones, so that their files can be told from another job's and pruned. */
#ifndef PACE_COORD_JOB_RUNS_H
#define PACE_COORD_JOB_RUNS_H

#include "coord/context.h"

/* Whether the id is that of this run, of a previous one, or of a committed checkpoint. */
bool runs_contain(const struct coord *coord, uint64_t run_id);

/* Adds an id to the previous runs. The files of a forgotten run are never pruned, so when the list
 * is full, a run without checkpoints is forgotten first. */
void runs_remember(struct coord *coord, uint64_t run_id);

/* Draws a new id for this run, and revises the record. */
void runs_begin(struct coord *coord);

/* Goes on under the id of a run whose checkpoints have been found. */
void runs_adopt(struct coord *coord, uint64_t run_id);

#endif

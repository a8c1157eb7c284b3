/* restore.h: sets up the job from the stored record, or from nodes that know more than the
 * database. */
#ifndef PACE_COORD_JOB_RESTORE_H
#define PACE_COORD_JOB_RESTORE_H

#include "coord/context.h"

/* Fills in the job from the stored record. `new_run` says that no node of that record is alive. */
void restore_from_record(struct coord *coord, const struct record *record, const char *shared_dir,
                         bool new_run);

/* Settles the workers' number of threads in exact mode. That number changes the bits, so a job
 * keeps the one that it began with. */
void restore_threads(struct coord *coord, const struct record *record);

/* Makes a blank record that of another job. Revises it. */
void restore_job_id(struct coord *coord, uint64_t job_id);

/* Takes the run ids and the lineage from a node's account of the job. The caller revises the
 * record. */
void restore_from_running_job(struct coord *coord, const struct running_job *job);

/* Frees what the job holds. */
void restore_free_job(struct coord *coord);

#endif

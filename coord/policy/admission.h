/* admission.h: which spec and description the job has, and when it starts. Brokers admit to the
 * step loop only the workers that have both. */
#ifndef PACE_COORD_POLICY_ADMISSION_H
#define PACE_COORD_POLICY_ADMISSION_H

#include "coord/context.h"

/* Settles on the first applicant, and accepts those like it. Any difference before the start fails
 * the job, and a later one refuses the worker. */
void admission_on_applicant(struct coord *coord, const struct message *message);

/* Whether enough nodes are ready, and their workers have started or have had their time to. */
bool admission_is_ready(const struct coord *coord, struct error *why_not);

/* The same, for a caller that waits. It starts the time that the other workers get after the
 * first. */
bool admission_await_workers(struct coord *coord, struct error *why_not);

/* What programs are told of the job's first start. It is taken from the checkpoints on the nodes'
 * disks if the database does not know it. */
struct job_beginning admission_job_beginning(const struct coord *coord);

/* Starts the job once its workers are there and its checkpoints are known. */
void admission_advance(struct coord *coord);

#endif

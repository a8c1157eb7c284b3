/* faults.h: gathers the events of a fault as they are emitted. Causes that strike before the job
 * has recovered count as one fault. monitor/fault_report.h reports it. */
#ifndef PACE_COORD_JOB_FAULTS_H
#define PACE_COORD_JOB_FAULTS_H

#include "coord/context.h"

/* Takes over the counts of the coordinator that ran before this one. */
void faults_restore(struct coord *coord, const struct status *stored);

/* Opens a fault or adds to the open one, if the event is a cause or a consequence. */
void faults_on_event(struct coord *coord, const struct event *event);

/* Closes the fault, which has cost `lost_ms` more, and returns it. One that has no cause yet is
 * also kept, since its cause may still be reported. */
struct fault faults_close(struct coord *coord, double lost_ms);

/* Charges the unsaved steps of a job that has failed to the open fault. Returns the last step that
 * is still valid. */
uint64_t faults_on_end(struct coord *coord);

void faults_clear(struct faults *faults);

#endif

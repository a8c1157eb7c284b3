/* lifecycle.h: whether the job has started, whether it is to stop, and how it ends. A stop or an
 * outcome takes effect with the next plan. plan/outcome.h checks an outcome before it is
 * announced. */
#ifndef PACE_COORD_JOB_LIFECYCLE_H
#define PACE_COORD_JOB_LIFECYCLE_H

#include "coord/context.h"

/* Starts the run, and asks for its first plan. */
void lifecycle_start(struct coord *coord);

void lifecycle_request_stop(struct coord *coord);

/* Requests a stop for a signal, after which this machine may not have long. */
void lifecycle_on_signal(struct coord *coord);

/* Has a stop end as a failure, once it has saved. */
void lifecycle_fail_after_stop(struct coord *coord, const char *reason);

/* Settles how the job ends, unless that is settled already. `with_state` says that the newest
 * checkpoint is the final state. `reason` may be NULL. */
void lifecycle_conclude(struct coord *coord, enum job_state outcome, bool with_state,
                        const char *reason);

/* Turns any outcome into a failure. */
void lifecycle_overrule(struct coord *coord, const char *reason);

/* Takes back a stop that no plan has announced yet. */
void lifecycle_reopen(struct coord *coord);

/* Goes on with an end that the last coordinator had decided. Call it once a node of that run has
 * reported: with only new ones, this is a new start. */
void lifecycle_resume_ending(struct coord *coord);

/* Takes in a node's requests to stop, and what it knows that a restarted coordinator does not. */
void lifecycle_on_heartbeat(struct coord *coord, const struct heartbeat *heartbeat);

void lifecycle_on_plan(struct coord *coord, const struct plan *plan);

#endif

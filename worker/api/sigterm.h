/* sigterm.h: defers a SIGTERM that would end the program, until its state is safe.
 *
 * The signal is only deferred, and only inside the step loop. A program with a handler of its own
 * is left alone, and a second signal does not wait. */
#ifndef PACE_WORKER_API_SIGTERM_H
#define PACE_WORKER_API_SIGTERM_H

#include "worker/paceline.h"

/* From now on, SIGTERM calls pace_job_preempt(). Cheap to repeat. */
void sigterm_catch(pace_job *job);

/* Undoes that. A signal that has been deferred then ends the process. */
void sigterm_release(pace_job *job);

#endif

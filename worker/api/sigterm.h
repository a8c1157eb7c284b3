/* sigterm.h: putting off a SIGTERM that would end the program, until its state is safe.
 *
 * It is only put off, and only inside the step loop. A program with a handler of its own is left
 * alone, and a second signal does not wait. */
#ifndef PACE_WORKER_API_SIGTERM_H
#define PACE_WORKER_API_SIGTERM_H

#include "worker/paceline.h"

/* From now on, SIGTERM calls pace_job_preempt(). Cheap to repeat. */
void sigterm_catch(pace_job *job);

/* Undoes that. A signal that has been put off then ends the process. */
void sigterm_release(pace_job *job);

#endif

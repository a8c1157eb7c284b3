/* subreaper.h: the small process between a broker and each worker.
 *
 * It adopts every descendant of the worker, and ends them all when the worker exits or the broker
 * dies, even by SIGKILL. It also passes on and logs the worker's output, so that a terminal that
 * has stopped reading blocks the worker and never the broker. Rank 0's subreaper guards the
 * MASTER_PORT (port_guard.h). */
#ifndef PACE_BROKER_IO_SUBREAPER_H
#define PACE_BROKER_IO_SUBREAPER_H

#include "common/util/util.h"

#define SUBREAPER_COMMAND "internal-subreaper"

/* What the subreaper sends the broker over a SOCK_SEQPACKET pair. The broker sends back single
 * bytes, each the number of a signal for the worker. */
struct subreaper_status {
    int pid;
    bool exited;
    int status;      /* As from wait(). */
    int exec_error;  /* An errno, if the program could not be started. */
    int store_error; /* An errno, if it was ended because its store could not be closed. */
    char stderr_tail[400];
};

/* Runs `program`. Returns the subreaper's exit status. */
int subreaper_main(const char *name, const char *log_path, char **program);

#endif

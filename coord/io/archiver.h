/* archiver.h: the process that keeps the coordinator's copy of the checkpoints.
 * membership/archive.h is its place in the state machine. */
#ifndef PACE_COORD_IO_ARCHIVER_H
#define PACE_COORD_IO_ARCHIVER_H

#include "common/net/address.h"
#include "common/os/process.h"

/* It is zeroed if the job has no archive. */
struct archiver {
    struct strings arguments;
    pid_t pid;
    uint64_t start_at_ms, pause_ms;
};

/* `key_file` may be NULL. */
void archiver_open(struct archiver *archiver, const char *dir, const struct address *coord,
                   const char *key_file);

/* Starts the process if it is not running. Call this now and then. */
void archiver_advance(struct archiver *archiver);

/* Call this for every child that has been reaped. */
void archiver_on_exit(struct archiver *archiver, pid_t pid);

/* A process that has been `dismissed` gets a moment to finish pruning. */
void archiver_close(struct archiver *archiver, bool dismissed);

#endif

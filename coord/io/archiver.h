/* archiver.h: the process that keeps the coordinator's copy of the checkpoints; see archive.c. */
#ifndef PACE_COORD_IO_ARCHIVER_H
#define PACE_COORD_IO_ARCHIVER_H

#include "common/net/address.h"
#include "common/os/process.h"

/* Zeroed while there is none to run. */
struct archiver {
    struct strings arguments;
    pid_t pid;
    uint64_t start_at_ms, pause_ms;
};

/* `key_file` may be NULL. */
void archiver_open(struct archiver *archiver, const char *dir, const struct address *coord,
                   const char *key_file);

/* Starts it if it is not running. Call it now and then. */
void archiver_advance(struct archiver *archiver);

/* For any child that has been reaped. */
void archiver_on_exit(struct archiver *archiver, pid_t pid);

/* If it has been `dismissed`, it gets a moment to finish pruning. */
void archiver_close(struct archiver *archiver, bool dismissed);

#endif

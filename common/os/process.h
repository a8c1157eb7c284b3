/* process.h: starts and reaps Paceline's own processes, and handles their signals and their limit
 * on open files. */
#ifndef PACE_COMMON_OS_PROCESS_H
#define PACE_COMMON_OS_PROCESS_H

#include <sys/types.h>

#include "common/util/error.h"
#include "common/util/string_list.h"

/* Runs a checkpoint service: `paceline internal-checkpoint-service KIND FOLDER...`. */
#define SERVICE_COMMAND "internal-checkpoint-service"

/* Where a child finds the socket to its parent. */
enum { PARENT_FD = 3 };

struct spawn {
    const struct strings *arguments; /* After "paceline". */
    const struct strings *variables; /* NAME=VALUE, in place of inherited ones. May be NULL. */
    int out, err, parent;            /* Descriptors for the child. 0 for none of its own. */
    bool dies_with_parent;
};

/* Runs this program again in a process group of its own, out of reach of the terminal's Ctrl-C.
 * Call it on the main thread. Returns the pid, or -1. */
pid_t spawn_self(const struct spawn *spawn, struct error *error);

/* The same, with a socket of this type as its PARENT_FD. Returns our end, or -1 with errno set. */
int spawn_with_socket(struct spawn spawn, int type, pid_t *pid);

/* Call before any thread starts. Returns a descriptor on which SIGINT, SIGTERM, SIGHUP and SIGCHLD
 * arrive. Ignores SIGPIPE. */
int signals_open(void);

/* Raises the soft limit on open files, which children inherit. */
void descriptors_raise_limit(void);

/* Whether that many more files can be opened. It takes none away from other threads. */
bool descriptors_are_spare(unsigned count, struct error *error);

/* Starts a thread that warns whenever this process runs out of descriptors. libzmq would only keep
 * trying to accept or to connect. Borrows `who`, as in "the coordinator", for good. */
void descriptors_watch(const char *who);

/* The next signal, or 0. */
int signals_take(int fd);

/* Sends SIGKILL to each child of this process for which `spare` is false or NULL. Returns how many
 * there were. A subreaper repeats this to end every descendant. */
unsigned kill_children(bool (*spare)(pid_t pid, const void *context), const void *context);

bool is_descendant(pid_t pid);

/* Kills and reaps every descendant of a subreaper. */
void end_descendants(void);

struct exit_text {
    char text[96];
};

/* As in "exited with status 3", from a status of wait(). */
struct exit_text exit_describe(int status);

/* Whether a status of wait() is the program's own doing, not a kill from outside. */
bool exit_is_own_error(int status);

#endif

/* arguments.h: a command line as the settings of a description.
 *
 * The worker's own command line is used, and not the node's, so that wrappers such as `env` or a
 * shell script neither count nor hide anything. The executable does not count, and of Python's own
 * words only the script's file name or the module does. A flag names the words that follow it, so
 * the order of flags does not matter, and `--a=1` is `--a 1`. */
#ifndef PACE_WORKER_IO_ARGUMENTS_H
#define PACE_WORKER_IO_ARGUMENTS_H

#include "common/proto/description.h"

/* `line` is `size` bytes of words, each of which ends in NUL. Both are false without memory. */
bool arguments_describe(const char *line, size_t size, struct description *description,
                        struct arena *arena);

/* Adds nothing where /proc is not mounted. */
bool arguments_describe_own(struct description *description, struct arena *arena);

#endif

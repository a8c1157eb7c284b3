/* fork.h: --init-from, which copies another job's checkpoint into a new job's folder.
 *
 * The copy gets a run id of its own. The coordinator then adopts it as it would after losing its
 * database, so no other process ever sees the other job's folders. */
#ifndef PACE_CLI_FORK_H
#define PACE_CLI_FORK_H

#include "cli/options.h"

/* False if the new job would write into the place that it begins from. */
bool fork_spares_source(const struct options *options, struct error *error);

/* Call it before the coordinator starts. It does nothing without the flag, or for a job that has
 * been forked already. */
bool fork_prepare(const struct options *options, struct error *error);

/* The same for a job in a place, which has all of its checkpoints. */
bool fork_prepare_in_place(const struct options *options, struct error *error);

#endif

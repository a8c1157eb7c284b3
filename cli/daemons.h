/* daemons.h: from flags to a running coordinator or node, for `coord`, `node` and `join`. */
#ifndef PACE_CLI_DAEMONS_H
#define PACE_CLI_DAEMONS_H

#include "cli/options.h"
#include "coord/io/main.h"

/* These return 0, or print an error and return an exit status. The second takes the node's name,
 * or NULL if that is chosen for it. */
int daemons_check_coord(const char *command, const struct options *options, struct key *key);
int daemons_check_node(const char *command, const struct options *options, const char *name);

/* These return the exit status. `in_place` is NULL and `follows_place` false, but under `join`. */
int daemons_run_coord(const struct options *options, const struct key *key,
                      const struct coord_in_place *in_place);
int daemons_run_node(const char *command, const struct options *options, const char *name,
                     const char *dir, bool follows_place);

#endif

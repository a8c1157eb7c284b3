/* access.h: keys and folders that keep a job to its owner. */
#ifndef PACE_CLI_ACCESS_H
#define PACE_CLI_ACCESS_H

#include "cli/options.h"
#include "common/net/key.h"
#include "common/os/folder.h"

/* Makes the folder of `paceline run`, which keeps a key there. Refuses one that anyone can change.
 */
bool access_make_folder(const char *dir, struct error *error);

/* Loads the --key, or else makes a new one in the folder, which must be locked. */
bool access_take_key(const struct options *options, struct path *file, struct key *key,
                     struct error *error);

/* Locks the first free folder of a pool, and gives its name. */
bool access_claim_folder(const char *pool, char name[MAX_NODE_NAME + 1], struct error *error);

#endif

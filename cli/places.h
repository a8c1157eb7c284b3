/* places.h: checks the places that a command is given, each of which may be in a bucket. */
#ifndef PACE_CLI_PLACES_H
#define PACE_CLI_PLACES_H

#include "cli/options.h"

/* Asks no server. `reads_bucket` says that the command takes a bucket as its --dir. */
bool places_are_valid(const struct options *options, bool reads_bucket, struct error *error);

/* Tries the --checkpoint-dir, if it is in a bucket. Without `has_nodes`, this machine need not be
 * able to reach it, and only the server's refusal counts. */
bool places_try_bucket(const struct options *options, bool has_nodes, struct error *error);

#endif

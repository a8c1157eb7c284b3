/* join.h: what the parts of `paceline join` share. join.c checks the command, and join_driver.c
 * runs the election, the node and at times the coordinator. Each child is `join` again, with a
 * --role. */
#ifndef PACE_CLI_JOIN_H
#define PACE_CLI_JOIN_H

#include "cli/options.h"
#include "common/net/address.h"
#include "common/place/place.h"
#include "coord/election/election.h"

#define ROLE_NODE "node"
#define ROLE_COORD "coord"
#define ROLE_FORK "fork"

/* The first message on a coordinator's socket to its parent. */
struct coord_start {
    struct candidacy candidacy;
    struct address own; /* This machine's numeric address. */
};

struct joiner {
    const struct options *options;
    struct place *place;
    const char *name, *dir;
    const char *job_flags; /* Those that must be the same on every machine. */
    struct address own;
    bool own_is_given;  /* Otherwise it follows from where the job's coordinator is. */
    bool is_on_network; /* It has --key or --insecure, and so need not stay on loopback. */
};

/* Returns the exit status. */
int join_drive(struct joiner *joiner, int signals);

#endif

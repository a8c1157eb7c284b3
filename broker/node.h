/* node.h: `paceline node`: the broker's state machine on real sockets, processes and time. */
#ifndef PACE_NODE_H
#define PACE_NODE_H

#include "common/address.h"
#include "common/process.h"

struct node_options {
    const char *name, *dir;
    struct address coord;
    struct address listen, advertise; /* No host for the default. */
    bool insecure;
    uint32_t workers;
    uint32_t machine_workers; /* How many share this machine's cores. */
    bool supervised;          /* `paceline run` tells the user how the job ended. */
    struct strings
        also_hold; /* Folders of nodes that no longer run, whose checkpoints it serves. */
    char **program;
};

/* Returns the exit status. */
int node_main(const struct node_options *options);

#endif

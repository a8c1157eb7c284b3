/* main.h: `paceline node`, the event loop that drives the broker's state machine with real sockets,
 * processes and time. */
#ifndef PACE_BROKER_IO_MAIN_H
#define PACE_BROKER_IO_MAIN_H

#include <string.h>

#include "common/net/address.h"
#include "common/net/key.h"
#include "common/os/process.h"
#include "common/proto/term.h"

enum { MAX_GPUS = MAX_NODE_WORKERS };

/* Workers are assigned these round-robin. */
struct gpus {
    uint32_t items[MAX_GPUS];
    uint32_t items_count; /* 0 for none. */
};

/* What `paceline join` sends its node on PARENT_FD. It gets a struct coord_contact back. */
struct node_order {
    struct term term;
    struct address coord;
    bool is_alive; /* That coordinator has been seen to write the record. */
};

struct node_options {
    const char *name, *dir;
    struct address coord;
    struct address listen, advertise; /* An empty host means the default. */
    const struct key *key;
    const char *key_file; /* NULL for none. */
    bool insecure;
    uint16_t master_port; /* 0 for a free one. */
    bool open_master_port;
    uint32_t workers;
    struct gpus gpus;
    uint32_t machine_workers; /* How many workers share this machine's cores. */
    bool supervised; /* It runs under `paceline run`, which tells the user how the job ended. */
    /* Folders of nodes that no longer run, whose checkpoints this node serves. */
    struct strings also_hold;
    char **program;
    bool follows_place; /* It runs under `paceline join`, which says where the coordinator is. */
    uint64_t grace_ms;
};

static inline bool node_is_archive(const struct node_options *options)
{
    return options->supervised && strcmp(options->name, ARCHIVE_NAME) == 0;
}

/* Returns the exit status. */
int node_main(const struct node_options *options);

#endif

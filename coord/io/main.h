/* main.h: `paceline coord`: the coordinator's state machine on a real socket, disk and clock. */
#ifndef PACE_COORD_IO_MAIN_H
#define PACE_COORD_IO_MAIN_H

#include "common/net/address.h"
#include "common/net/key.h"
#include "common/proto/status.h"
#include "common/util/string_list.h"
#include "coord/coord.h"
#include "coord/election/election.h"

/* A supervised coordinator prints its address. If it has a dashboard, it first prints this and
 * the dashboard's address. */
#define DASHBOARD_ANNOUNCEMENT "dashboard "

/* The exit status of a candidate that has not won, or of a coordinator that has been deposed. */
enum { EXIT_DEPOSED = 3 };

/* Under `paceline join`, which has the other end of PARENT_FD. That gets a byte once the term has
 * begun, and closes its end to have the coordinator resign. */
struct coord_in_place {
    struct candidacy candidacy;
    const char *node;
    struct address host;   /* Where other machines reach this one. */
    const char *job_flags; /* For the record. */
    /* The arguments of a process that only the winner may run before the job starts, or NULL. */
    const struct strings *preparation;
};

struct coord_options {
    const char *dir;
    const char *shared_dir; /* Absolute, or NULL. */
    struct address listen;
    struct address http; /* Its host is empty without --http. */
    const char *http_names;
    const struct key *key;
    const char *key_file; /* NULL for none. */
    bool insecure;
    bool new_cluster; /* Every node of the last run is known to be dead. */
    bool supervised;  /* `paceline run` shows the events, and reads the address. */
    struct job_options job;
    const struct coord_in_place *in_place; /* NULL unless the shared dir is the job's place. */
};

/* Returns the exit status. */
int coord_main(const struct coord_options *options);

#endif

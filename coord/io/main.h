/* main.h: `paceline coord`: the coordinator's state machine on a real socket, disk and clock. */
#ifndef PACE_COORD_IO_MAIN_H
#define PACE_COORD_IO_MAIN_H

#include "common/net/address.h"
#include "common/net/key.h"
#include "common/proto/status.h"
#include "coord/coord.h"

/* A supervised coordinator prints its address. If it has a dashboard, it first prints this and
 * the dashboard's address. */
#define DASHBOARD_ANNOUNCEMENT "dashboard "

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
};

/* Returns the exit status. */
int coord_main(const struct coord_options *options);

#endif

/* probe.h: diagnoses what is at an address, since libzmq only ever retries in silence.
 *
 * These calls block, for a few seconds at most. Each error gives the cause and the remedy. */
#ifndef PACE_COMMON_NET_PROBE_H
#define PACE_COMMON_NET_PROBE_H

#include "common/net/net.h"

enum finding {
    FOUND,
    FOUND_NOTHING,    /* It may still start. */
    FOUND_MISMATCH,   /* Waiting will not help. */
    FOUND_OTHER_ROLE, /* A node in place of a coordinator, or the reverse. */
};

struct meeting {
    struct address coord, local;  /* The numeric ends of the connection. */
    struct message *cluster_info; /* The caller owns it. */
};

/* Tries each of the name's addresses. `job_id` names the job that is wanted, or is 0 for any. */
enum finding probe_coord(struct net *net, const struct address *address, uint64_t job_id,
                         struct meeting *meeting, struct error *error);

/* Whether a node there admits us. Without a `token`, one that asks for it is found all the same. */
enum finding probe_node(struct net *net, const struct address *address, uint64_t token,
                        struct error *error);

struct link_speed {
    double bytes_per_second, round_trip_ms;
};

/* Measures a link by sending a node all that it takes, for half a second. */
bool probe_speed(struct net *net, const struct address *address, uint64_t token,
                 struct link_speed *speed, struct error *error);

#endif

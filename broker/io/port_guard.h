/* port_guard.h: keeps other machines from a script's store at MASTER_PORT.
 *
 * The stores of PyTorch and Paddle listen on every interface, whatever address they are given. So
 * rank 0's subreaper takes hold of the store's socket, and ties it to loopback. */
#ifndef PACE_BROKER_IO_PORT_GUARD_H
#define PACE_BROKER_IO_PORT_GUARD_H

#include <sys/types.h>

#include "common/util/util.h"

/* 1 if no other machine needs the port, since the job's processes all meet on loopback. */
#define ENV_ALL_LOCAL "PACELINE_ALL_LOCAL"

struct port_guard {
    uint16_t port; /* 0 if there is nothing to guard. */
    pid_t pid;     /* Who has the socket that has been tied, */
    int fd;        /* as which descriptor, */
    ino_t inode;   /* and which socket it is. */
    int pause_ms;
    int refusal; /* An errno, once the system has kept an open store from being tied. */
};

/* For the worker whose variables this process has. */
struct port_guard port_guard_new(void);

/* Returns the milliseconds until the next call, or -1 for none. */
int port_guard_look(struct port_guard *guard);

#endif

/* master.h: the MASTER_PORT, on which rank 0 of a script for torchrun or Paddle's launcher meets
 * the others. Whoever uses it shows that the job's ranks are fixed. */
#ifndef PACE_MASTER_H
#define PACE_MASTER_H

#include <sys/types.h>

#include "common/address.h"

/* 1 if the job's processes all meet on loopback, and so no other machine needs the port. */
#define ENV_ALL_LOCAL "PACELINE_ALL_LOCAL"

struct master {
    uint16_t port;
    int keeper, stand_in; /* Sockets, or -1. */
};

/* Keeps a free port from other programs, unless `port` names one. */
bool master_open(struct master *master, uint16_t port, struct error *error);
void master_close(struct master *master);

/* Whether something listens on it. Once rank 0 has `gone` for good, we listen on `host` in its
 * place, and it is whether something calls: that would otherwise keep calling for half an hour. */
bool master_is_used(struct master *master, bool gone, const char *host);

/* The stores of PyTorch and Paddle listen on every interface, whatever address they are given. So
 * rank 0's keeper takes hold of the store's socket, and ties it to loopback. */
struct master_guard {
    uint16_t port; /* 0 if there is nothing to guard. */
    pid_t pid;     /* Who has the socket that has been tied, */
    int fd;        /* as which descriptor, */
    ino_t inode;   /* and which socket it is. */
    int pause_ms;
};

/* For the worker whose variables this process has. */
struct master_guard master_guard_new(void);

/* Returns the milliseconds until the next call, or -1 for none. */
int master_guard_look(struct master_guard *guard);

#endif

/* port_guard.h: keeps other machines from a script's store at MASTER_PORT.
 *
 * The stores of PyTorch and Paddle listen on every interface, whatever address they are given. So
 * rank 0's subreaper duplicates the store's socket, and binds it to the loopback device. */
#ifndef PACE_BROKER_IO_PORT_GUARD_H
#define PACE_BROKER_IO_PORT_GUARD_H

#include <sys/types.h>

#include "common/util/util.h"

/* 1 if no other machine needs the port, since the job's processes all meet on loopback. */
#define ENV_ALL_LOCAL "PACELINE_ALL_LOCAL"

struct port_guard {
    uint16_t port; /* 0 if there is nothing to guard. */
    pid_t pid;     /* The process whose socket has been bound to loopback. */
    int fd;        /* That socket's descriptor there. */
    ino_t inode;   /* That socket's inode. */
    int pause_ms;
    int refusal; /* An errno, if the system has refused to let an open store be bound. */
};

/* Reads the port and the rank from this process's environment, which is the worker's. */
struct port_guard port_guard_new(void);

/* Binds the store to loopback if it has appeared. Returns the milliseconds until the next call, or
 * -1 for none. */
int port_guard_look(struct port_guard *guard);

#endif

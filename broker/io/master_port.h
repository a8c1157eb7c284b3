/* master_port.h: reserves and watches the MASTER_PORT, which is the rendezvous of a script written
 * for torchrun or Paddle's launcher. Any use of it shows that the job's ranks are fixed. */
#ifndef PACE_BROKER_IO_MASTER_PORT_H
#define PACE_BROKER_IO_MASTER_PORT_H

#include "common/net/address.h"

struct master {
    uint16_t port;
    int reservation, stand_in; /* Sockets, or -1. */
};

/* Reserves a free port, unless `port` names one. */
bool master_open(struct master *master, uint16_t port, struct error *error);

void master_close(struct master *master);

/* Whether something listens on the port. Once rank 0 has `gone` for good, we listen on `host` in
 * its place, and return whether another rank calls. That rank would otherwise retry for half an
 * hour. */
bool master_is_used(struct master *master, bool gone, const char *host);

/* Whether something listens on the port on every address. */
bool master_is_open(uint16_t port);

/* Closes `*fd` unless it is -1, and sets it to -1. */
void close_socket(int *fd);

#endif

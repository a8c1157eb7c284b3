/* master_port.h: the MASTER_PORT, on which rank 0 of a script for torchrun or Paddle's launcher
 * meets the others. Whoever uses it shows that the job's ranks are fixed. */
#ifndef PACE_BROKER_IO_MASTER_PORT_H
#define PACE_BROKER_IO_MASTER_PORT_H

#include "common/net/address.h"

struct master {
    uint16_t port;
    int reservation, stand_in; /* Sockets, or -1. */
};

/* Keeps a free port from other programs, unless `port` names one. */
bool master_open(struct master *master, uint16_t port, struct error *error);
void master_close(struct master *master);

/* Whether something listens on it. Once rank 0 has `gone` for good, we listen on `host` in its
 * place, and it is whether something calls: that would otherwise keep calling for half an hour. */
bool master_is_used(struct master *master, bool gone, const char *host);

bool master_is_open(uint16_t port); /* Something listens on it, on every address. */

void close_socket(int *fd); /* Unless it is -1, which it is afterwards. */

#endif

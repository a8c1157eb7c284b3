/* broker_client.h: a handle's channel to the node's broker, and the only place where it waits. */
#ifndef PACE_WORKER_IO_BROKER_CLIENT_H
#define PACE_WORKER_IO_BROKER_CLIENT_H

#include <sys/types.h>

#include "common/os/channel.h"
#include "worker/paceline.h"

struct broker_client {
    struct channel *channel; /* NULL when the program runs alone. */
    int interrupt;           /* An eventfd. */
    pid_t pid;
};

/* Call broker_client_clear() on failure too. */
pace_status broker_client_init(struct broker_client *client, struct error *error);
void broker_client_clear(struct broker_client *client);

/* Whether a broker started this process. */
bool broker_client_has_broker(void);

/* What that broker has told the process, or rank 0 of 1 without one. */
bool broker_client_read_rank(uint32_t *rank, uint32_t *world_size, struct error *error);

/* Connects to that broker, if there is one, and sends `hello` with the token added. */
pace_status broker_client_connect(struct broker_client *client, struct message hello,
                                  struct error *error);

bool broker_client_is_forked(const struct broker_client *client);

/* Empties the outbox into the channel, and with `flush` writes it. */
pace_status broker_client_send(struct broker_client *client, struct outbox *outbox, bool flush,
                               struct error *error);

/* Appends what has arrived to `inbox`, without waiting. */
pace_status broker_client_receive(struct broker_client *client, struct message **inbox,
                                  struct error *error);

/* Sleeps until something arrives. PACE_AGAIN at the deadline, on broker_client_interrupt(), and on
 * a signal unless the deadline is NEVER. */
pace_status broker_client_wait(struct broker_client *client, uint64_t deadline_ms,
                               struct message **inbox, struct error *error);

/* The same for a fixed time. At its end, and on a signal, the result is PACE_OK. */
pace_status broker_client_nap(struct broker_client *client, uint64_t microseconds,
                              struct message **inbox, struct error *error);

/* These are async-signal-safe. A wait that is only woken returns PACE_OK. */
void broker_client_interrupt(struct broker_client *client);
void broker_client_wake(struct broker_client *client);

/* Sends a HELLO on a connection of its own. Returns the answer as a list, or NULL if none comes. */
struct message *broker_client_ask(struct hello hello, uint64_t timeout_ms);

#endif

/* channel.h: a Unix socket between two processes of one node, which carries messages and lends
 * shared memory.
 *
 * A message's spans are lent, not copied. A buffer's descriptor crosses once and its mapping is
 * kept. The lender holds a reference until the borrower has dropped all of its own, or the channel
 * closes. The borrower can only read. Nothing here blocks. */
#ifndef PACE_COMMON_OS_CHANNEL_H
#define PACE_COMMON_OS_CHANNEL_H

#include <sys/socket.h>
#include <sys/un.h>

#include "common/proto/outbox.h"

struct channel;

/* Takes a connected Unix stream socket, on failure too. NULL without memory. */
struct channel *channel_new(int fd);

/* Accepts NULL. Borrowed buffers stay mapped while they have references. */
void channel_free(struct channel *channel);

int channel_fd(const struct channel *channel);

/* Whether to poll for writing too. */
bool channel_is_blocked(const struct channel *channel);

/* Queues a message. Its spans must be shared memory. */
bool channel_send(struct channel *channel, const struct action *action, struct error *error);

/* Writes what the socket takes. Returned loans ride along with messages, so that they wake nobody,
 * unless `eager`. */
bool channel_flush(struct channel *channel, bool eager, struct error *error);

/* Reads what has arrived, and appends the messages to `list`. Any failure is final. */
enum channel_state { CHANNEL_OPEN, CHANNEL_CLOSED, CHANNEL_BROKEN };
enum channel_state channel_receive(struct channel *channel, struct message **list,
                                   struct error *error);

/* The abstract socket called `name`, which vanishes with its listener. Returns its length. */
socklen_t channel_address(const char *name, struct sockaddr_un *address);

#endif

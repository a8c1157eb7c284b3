/* uplink.h: a handle's connection to the node's broker, and the only place where it waits. */
#ifndef PACE_UPLINK_H
#define PACE_UPLINK_H

#include <sys/types.h>

#include "common/channel.h"
#include "worker/paceline.h"

struct uplink {
    struct channel *channel; /* NULL when the program runs alone. */
    int interrupt;           /* An eventfd. */
    pid_t pid;
};

/* Call uplink_clear() on failure too. */
pace_status uplink_init(struct uplink *uplink, struct error *error);
void uplink_clear(struct uplink *uplink);

/* Whether a broker started this process. */
bool uplink_has_broker(void);

/* Says hello to that broker, if there is one. It adds the token. */
pace_status uplink_connect(struct uplink *uplink, struct message hello, struct error *error);

bool uplink_is_forked(const struct uplink *uplink);

/* Empties the outbox into the channel, and with `flush` writes it. */
pace_status uplink_send(struct uplink *uplink, struct outbox *outbox, bool flush,
                        struct error *error);

/* Appends what has arrived to `inbox`, without waiting. */
pace_status uplink_receive(struct uplink *uplink, struct message **inbox, struct error *error);

/* Sleeps until something arrives. PACE_AGAIN at the deadline, on uplink_interrupt(), and on a
 * signal unless the deadline is NEVER. */
pace_status uplink_wait(struct uplink *uplink, uint64_t deadline_ms, struct message **inbox,
                        struct error *error);

/* The same for so long, after which, and on a signal, it is PACE_OK. */
pace_status uplink_nap(struct uplink *uplink, uint64_t microseconds, struct message **inbox,
                       struct error *error);

/* These are async-signal-safe. A wait that is only woken returns PACE_OK. */
void uplink_interrupt(struct uplink *uplink);
void uplink_wake(struct uplink *uplink);

#endif

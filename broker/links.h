/* links.h: flow control and loss detection between brokers. Pure.
 *
 * Each envelope says how many bytes of chunks and letters its sender has `sent` on this link under
 * this plan, and the highest such count that it has `seen` from the other side. The difference is
 * held under a window. libzmq loses messages when it reconnects: the receiver then finds a gap in
 * the count and raises `losses`, and the sender repeats whatever may still be needed. A sender that
 * hears nothing probes, which exposes a gap at the end too. So a slow peer causes no repeats.
 *
 * An idle link still carries a message now and then, so silence means that it is broken.
 *
 * An envelope also has its sender's clock, `at_us`, and the recent mean `lag_us` of what came the
 * other way: arrival minus `at_us`. In the sum of the two lags, the clocks' difference cancels. */
#ifndef PACE_LINKS_H
#define PACE_LINKS_H

#include "broker/activity.h"
#include "common/outbox.h"

/* Of what has come on a link. */
struct arrivals {
    double bytes;
    double lag_us; /* Each message's, times its bytes. */
};

struct link {
    uint64_t peer;
    uint64_t sent, acknowledged, window;
    uint64_t seen, told; /* Received, and as last told to the peer. */
    uint32_t losses, their_losses;
    bool credit_due;
    uint64_t probe_at_ms, redial_at_ms; /* 0 while nothing is outstanding. */
    bool used;                          /* Since `ping_at_ms` last came. */
    bool heard;                         /* Ever. Until then, `heard_at_ms` is when it was made. */
    uint64_t ping_at_ms, heard_at_ms, dialled_at_ms;
    const char *address; /* In the plan. */
    struct arrivals since[RECENT_MARKS];
    int64_t their_lag_us;
};

struct links {
    struct outbox *outbox;
    struct envelope self; /* The epoch, sender, plan and time of what is sent. */
    struct link *items;
    uint32_t items_count;
};

/* Connects to the plan's nodes and to no others, and starts every count again. Borrows the plan.
 * Messages of older plans must be dropped from now on, and count as lost. */
void links_follow(struct links *links, const struct plan *plan, uint64_t now_ms);
void links_clear(struct links *links);

/* NULL for a node that is not a peer. */
struct link *links_find(const struct links *links, uint64_t peer);

bool link_has_room(const struct link *link);

/* Whether the peer has been silent for longer than a sound link ever is, or has yet to speak. */
bool link_is_in_doubt(const struct link *link, uint64_t now_ms);

/* Fills in the envelope. */
void links_send(struct links *links, struct link *link, struct message *message);

/* Has every peer repeat what may still be needed, as after a loss. */
void links_ask_again(struct links *links);

/* Returns whether the peer has lost something that we sent. */
bool link_receive(struct link *link, const struct message *message);

void links_time_arrival(struct links *links, const struct message *message);
void links_set_mark(struct links *links);

/* There and back, or NEVER if that is not known. */
uint64_t link_delay_us(const struct link *link);

static inline double link_recent_bytes(const struct link *link)
{
    return link->since[OLDER].bytes;
}

/* Sends credit and probes. Returns when to call it again. */
uint64_t links_advance(struct links *links, uint64_t now_ms);

#endif

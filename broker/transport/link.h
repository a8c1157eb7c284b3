/* link.h: flow control and loss detection between brokers. Pure.
 *
 * Each envelope says how many bytes of chunks, packets and fragments its sender has `sent` on this
 * link under this plan, and the highest such count that it has `seen` from the other side. The
 * difference is held under a window. libzmq loses messages when it reconnects: the receiver then
 * finds a gap in the count and raises `losses`, and the sender repeats whatever may still be
 * needed. A sender that hears nothing probes, which exposes a gap at the end too. So a slow peer
 * causes no repeats.
 *
 * An idle link still carries a message now and then, so silence means that it is broken. On a slow
 * link one message can take many seconds, so any byte of it counts as a sign of life.
 *
 * Fragments of a transfer give way to steps. Alone, they keep only enough in flight to fill the
 * link, so that a step finds a short queue. On a link that steps fill, they get half.
 *
 * An envelope also has its sender's clock, `at_us`, and the recent mean `lag_us` of what came the
 * other way: arrival minus `at_us`. In the sum of the two lags, the clocks' difference cancels. */
#ifndef PACE_BROKER_TRANSPORT_LINK_H
#define PACE_BROKER_TRANSPORT_LINK_H

#include "common/proto/outbox.h"

/* "Recent" is since the older of two marks, which move on every few seconds. */
enum { OLDER, NEWER, RECENT_MARKS };

/* Of what has come on a link. */
struct arrivals {
    double bytes;
    double lag_us; /* Each message's, times its bytes. */
};

/* How much of a link is for the fragments of transfers. */
struct fragment_budget {
    uint64_t in_flight; /* Fragments go while less than this is, */
    uint64_t earned;    /* and beyond that as many bytes as other messages have had. */
    uint64_t least_round_trip_ms;
    /* The fragment whose round trip is being timed. Its count is 0 if there is none. */
    uint64_t timed_count, timed_in_flight, timed_at_ms;
};

struct link {
    uint64_t peer;
    uint64_t sent, acknowledged, window;
    uint64_t seen, told; /* Received, and as last told to the peer. */
    uint32_t losses, their_losses;
    uint64_t repeat_at_ms; /* Further losses of theirs are answered from then on. */
    bool credit_due, owes_repeat;
    uint64_t probe_at_ms;      /* 0 while nothing is outstanding. */
    uint64_t unheard_since_ms; /* Since the peer says that it does not hear us, or 0. */
    uint64_t needed_at_ms;     /* Of a relayed link: when a transfer last used it. */
    struct fragment_budget budget;
    bool used;  /* Since `ping_at_ms` last came. */
    bool heard; /* Ever. Until then, `heard_at_ms` is when it was made. */
    uint64_t ping_at_ms, heard_at_ms, dialled_at_ms;
    const char *address; /* In the plan. */
    struct arrivals since[RECENT_MARKS];
    int64_t their_lag_us;
};

struct links {
    struct outbox *outbox;
    struct envelope self; /* The job id, sender, plan and time of what is sent. */
    bool relayed;         /* They go through the coordinator, and belong to no plan. */
    uint64_t node_window; /* For all links together. 0 for the usual. */
    struct link *items;
    uint32_t items_count;
};

/* As in struct links. */
struct links_config {
    struct outbox *outbox;
    uint64_t sender, node_window;
    bool relayed;
};

void links_init(struct links *links, struct links_config config);

/* For the envelopes of what is sent from now on. */
void links_set_job(struct links *links, uint64_t job_id);
void links_set_time(struct links *links, uint64_t now_us);

/* This process was not running for that long, so the silence was not the peers'. */
void links_discount_absence(struct links *links, uint64_t absence_ms);

/* Connects to the plan's nodes and to no others, and starts every count again. Borrows the plan.
 * Messages of older plans must be dropped from now on, and count as lost. */
void links_follow(struct links *links, const struct plan *plan, uint64_t now_ms);
void links_clear(struct links *links);

/* NULL for a node that is not a peer. */
struct link *links_find(const struct links *links, uint64_t peer);

/* For relayed links, which come and go with transfers. The first finds or adds one. */
struct link *links_open(struct links *links, uint64_t peer, uint64_t now_ms);
void links_close(struct links *links, struct link *link);

bool link_has_room(const struct link *link);

/* The size of the fragment of a transfer that may be sent now, or 0. */
uint64_t links_room_for_fragment(const struct links *links, const struct link *link);

/* Bytes have come from the peer. The envelope is NULL if they are not yet a whole message. */
void link_hear(struct link *link, const struct envelope *envelope, uint64_t now_ms);

/* For how long nothing has got through in one of the two directions. */
uint64_t link_broken_ms(const struct link *link, uint64_t now_ms);

/* Whether the peer has been silent for longer than a intact link ever is, or has yet to speak. */
bool link_is_in_doubt(const struct link *link, uint64_t now_ms);

/* Fills in the envelope. */
void links_send(struct links *links, struct link *link, struct message *message);

/* Has every peer repeat what may still be needed, as after a loss. */
void links_ask_again(struct links *links);

/* Returns whether the peer has lost something that we sent. */
bool links_receive(const struct links *links, struct link *link, const struct message *message);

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

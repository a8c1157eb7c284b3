/* link.h: the links between brokers, with their credit-based flow control.
 *
 * Flow control. Each envelope says how many bytes of chunks, packets and fragments its sender has
 * `sent` on its connection under this plan, and the highest such counts that it has `seen` from the
 * other side. The bytes in flight are held under a window; see capacity.h and connections.h.
 *
 * Loss. The same counts show a lost message; see loss_detection.h.
 *
 * Liveness. See hearing.h.
 *
 * Delay. An envelope also has its sender's clock, `at_us`, and `lag_us`: the recent mean of arrival
 * time minus `at_us` in the other direction. In the sum of the two lags, the clocks' offset
 * cancels. */
#ifndef PACE_BROKER_TRANSPORT_LINK_H
#define PACE_BROKER_TRANSPORT_LINK_H

#include "broker/transport/fragment_budget.h"
#include "broker/transport/round_trip.h"
#include "common/proto/outbox.h"

enum { PING_MS = 300 };

/* A node's links share this many connections for data, but each has its main one. */
enum { NODE_CONNECTIONS = 16 };

/* "Recent" figures count from the older of two marks, which move on every few seconds. */
enum { OLDER, NEWER, RECENT_MARKS };

/* Totals of what has arrived on a link since a mark. */
struct arrivals {
    double bytes;
    double lag_us; /* The sum of each message's lag times its bytes. */
};

/* The TCP connection that we have dialled, and the peer's that has the same index. */
struct link_connection {
    uint64_t sent, acknowledged;
    uint64_t probe_at_ms; /* 0 while nothing is outstanding. */
    uint64_t dialled_at_ms;
    bool is_open;
    bool used;           /* Something has been sent in this ping interval. */
    uint64_t seen, told; /* The peer's count as received, and as last acknowledged to it. */
    uint64_t heard_until_ms;
};

struct link {
    uint64_t peer;
    struct link_connection connections[LINK_CONNECTIONS];
    struct capacity capacity;
    struct fragment_budget budget;
    struct link_round_trip round_trip;
    uint32_t losses;                       /* The gaps that we have found. */
    uint32_t told_losses, repeated_losses; /* The peer's. */
    uint64_t repeat_at_ms; /* The peer's further losses are not answered before this time. */
    bool has_given_up;     /* A connection was closed with data in flight. */
    bool credit_due;
    uint32_t they_hear; /* A bit for each of our connections. */
    /* Since when the peer says that it does not hear us, or the main connection. Otherwise 0. */
    uint64_t unheard_since_ms, main_unheard_since_ms;
    uint64_t needed_at_ms; /* When a transfer last used this link, if it is relayed. */
    bool heard;            /* If false, `heard_at_ms` is when the link was made. */
    uint64_t ping_at_ms, heard_at_ms, main_heard_at_ms;
    uint64_t main_lapses_ms; /* Its recent silences, less the time that it has worked since. */
    uint32_t dials;
    const char *address; /* Borrowed from the plan. */
    struct arrivals since[RECENT_MARKS];
    int64_t their_lag_us;
    uint64_t their_term; /* These two are as in the peer's last envelope. */
    bool has_coord;
};

struct links {
    struct outbox *outbox;
    struct envelope self; /* The job id, sender, plan and time of what is sent. */
    bool relayed;         /* These links go through the coordinator, and belong to no plan. */
    uint64_t node_window; /* The least for all links together, or 0 for the default. */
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

/* These set fields of the envelopes that are sent from now on. */
void links_set_job(struct links *links, uint64_t job_id);
void links_set_coord(struct links *links, uint64_t term, bool has_coord);
void links_set_time(struct links *links, uint64_t now_us);

/* Connects to the plan's nodes and to no others, and restarts every count. Borrows the plan. From
 * now on the caller must drop messages of older plans, which count as lost. */
void links_follow(struct links *links, const struct plan *plan, uint64_t now_ms);

void links_clear(struct links *links);

/* Returns NULL for a node that is not a peer. */
struct link *links_find(const struct links *links, uint64_t peer);

/* These are for relayed links, which come and go with transfers. The first finds or adds one. */
struct link *links_open(struct links *links, uint64_t peer, uint64_t now_ms);
void links_close(struct links *links, struct link *link);

bool link_has_room(const struct link *link);

/* So many round trips, for a time-out. */
uint64_t link_trips_ms(const struct link *link, uint32_t trips);

/* Fills in the envelope and sends. The caller checks for room first if the message has data. */
void links_send(struct links *links, struct link *link, struct message *message);
void links_send_on(struct links *links, struct link *link, uint32_t index, struct message *message);

/* Reports a loss to every peer, so that each repeats what may still be needed. */
void links_ask_again(struct links *links);

/* Takes the counts in a message's envelope. Returns true if the peer has lost something that we
 * sent, which the caller must then repeat. */
bool links_receive(const struct links *links, struct link *link, const struct message *message);

/* These measure recent delay and traffic. The second moves the marks on. */
void links_time_arrival(struct links *links, const struct message *message);
void links_set_mark(struct links *links);

/* Returns the recent round-trip delay, or NEVER if it is unknown. */
uint64_t link_delay_us(const struct link *link);

static inline double link_recent_bytes(const struct link *link)
{
    return link->since[OLDER].bytes;
}

/* Sends credit, probes and pings, and redials silent peers. Returns when to call it again. */
uint64_t links_advance(struct links *links, uint64_t now_ms);

#endif

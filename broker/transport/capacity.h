/* capacity.h: how much a link has in flight, and on how many connections.
 *
 * The window is a few times what the link delivers in a round trip, which is measured whenever the
 * window is full.
 *
 * One connection may be held back by TCP's buffers, by a cloud's limit on each flow, by loss, or by
 * the core that encrypts it. None of that shows from outside, so a link that is busy with chunks
 * tries more connections, and keeps them if it is then faster. A measure can be
 * wrong and a link can change, so the trial is repeated ever more rarely. */
#ifndef PACE_BROKER_TRANSPORT_CAPACITY_H
#define PACE_BROKER_TRANSPORT_CAPACITY_H

#include "common/proto/message.h"

struct capacity_limits {
    uint64_t chunk; /* The size of a large message. */
    uint64_t least_window, largest_window;
    uint32_t connections;
};

/* The time in which many chunks were in flight, and what was delivered in it. */
struct busy_time {
    uint64_t us, bytes;
};

enum trial_stage {
    TRIAL_SETTLING, /* TCP is being given time to find its speed. */
    TRIAL_MEASURING,
    TRIAL_DECIDED,
};

struct capacity {
    struct capacity_limits limits;
    uint64_t sent, acknowledged; /* On all connections, under this plan. */
    uint64_t fitting;            /* The window that the last measure asks for. */
    /* The bytes that filled the window, which are being timed. Their end is 0 if there are none. */
    uint64_t timed_end, timed_bytes, timed_at_us;
    uint32_t connections; /* For chunks. */
    uint64_t chunks_end;  /* What `sent` was after the last one. */
    uint64_t counted_us;  /* The busy time is counted up to this moment. */
    struct busy_time busy;
    enum trial_stage stage;
    uint64_t pause_us;  /* Of busy time, before the next trial. */
    double rate_of_one; /* In bytes a microsecond. */
};

/* Restarts the counts, and keeps what has been learnt. Begin with a zeroed one. */
void capacity_restart(struct capacity *capacity, struct capacity_limits limits);

void capacity_on_send(struct capacity *capacity, uint64_t bytes, bool is_chunk, uint64_t now_us);
void capacity_on_credit(struct capacity *capacity, uint64_t bytes, uint64_t round_trip_us,
                        uint64_t now_us);

/* Bytes that will get no credit. */
void capacity_on_loss(struct capacity *capacity, uint64_t bytes);

uint64_t capacity_window(const struct capacity *capacity);

static inline uint64_t capacity_in_flight(const struct capacity *capacity)
{
    return capacity->sent - capacity->acknowledged;
}

/* So many bytes get credit at once, and are worth overtaking. */
static inline uint64_t capacity_bulk(const struct capacity *capacity)
{
    return capacity->limits.chunk / 4;
}

#endif

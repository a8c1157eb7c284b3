#include "broker/transport/capacity.h"

/* Trying is kept if it is this much faster, and taken as far as it goes at the second gain. */
#define WORTHWHILE_GAIN 1.25
#define LARGE_GAIN 2.0
/* On a long link one connection soon fills TCP's buffers, and new ones are slow to show their
 * speed. So they are kept unless they do harm. */
#define BEARABLE_GAIN 0.7

enum {
    WINDOW_TRIPS = 3,
    TRIED_CONNECTIONS = 4,
    /* A handshake and TCP's slow start take about this many round trips. */
    SETTLING_TRIPS = 10,
    MEASURING_TRIPS = 5,
    LEAST_STAGE_US = 100000,
    /* Credit comes for whole chunks, so a measure needs this many from each connection. */
    MEASURED_CHUNKS = 12,
    PAUSE_TRIPS = 2000,
    FIRST_PAUSE_US = 30000000,
    LONGEST_PAUSE_US = 1000000000,
};

void capacity_restart(struct capacity *capacity, struct capacity_limits limits)
{
    capacity->limits = limits;
    capacity->sent = capacity->acknowledged = capacity->timed_end = capacity->chunks_end = 0;
    capacity->connections =
        (uint32_t)max_u64(1, min_u64(capacity->connections, limits.connections));
}

/* Each connection has a chunk to go on with while the credit for its last one is on its way. */
uint64_t capacity_window(const struct capacity *capacity)
{
    const struct capacity_limits *limits = &capacity->limits;
    uint64_t wanted = max_u64(capacity->fitting, 2 * limits->chunk * capacity->connections);
    return max_u64(limits->least_window, min_u64(wanted, limits->largest_window));
}

static void count_busy_time(struct capacity *capacity, uint64_t bytes, uint64_t now_us)
{
    if (capacity->acknowledged < capacity->chunks_end &&
        capacity_in_flight(capacity) >= capacity->limits.least_window / 2) {
        capacity->busy.us += now_us - capacity->counted_us;
        capacity->busy.bytes += bytes;
    }
    capacity->counted_us = now_us;
}

void capacity_on_send(struct capacity *capacity, uint64_t bytes, bool is_chunk, uint64_t now_us)
{
    count_busy_time(capacity, 0, now_us);
    capacity->sent += bytes;
    if (is_chunk)
        capacity->chunks_end = capacity->sent;
    if (bytes > 0 && capacity->timed_end == 0 &&
        capacity_in_flight(capacity) >= capacity_window(capacity) * 3 / 4) {
        capacity->timed_end = capacity->sent;
        capacity->timed_bytes = capacity_in_flight(capacity);
        capacity->timed_at_us = now_us;
    }
}

static enum trial_stage judge(struct capacity *capacity, double rate, uint64_t round_trip_us)
{
    uint32_t most = capacity->limits.connections;
    if (capacity->connections == 1) {
        capacity->rate_of_one = rate;
        capacity->connections = (uint32_t)min_u64(TRIED_CONNECTIONS, most);
        return TRIAL_SETTLING;
    }
    bool is_long = capacity->rate_of_one * (double)round_trip_us >= (double)capacity->limits.chunk;
    if (rate < (is_long ? BEARABLE_GAIN : WORTHWHILE_GAIN) * capacity->rate_of_one)
        capacity->connections = 1;
    if (rate >= LARGE_GAIN * capacity->rate_of_one)
        capacity->connections = most;
    /* On a long link, going back to one connection is costly. */
    uint64_t least_us =
        FIRST_PAUSE_US + (is_long && capacity->connections > 1) * PAUSE_TRIPS * round_trip_us;
    capacity->pause_us = min_u64(max_u64(least_us, 2 * capacity->pause_us), LONGEST_PAUSE_US);
    return TRIAL_DECIDED;
}

static bool stage_is_over(const struct capacity *capacity, uint64_t round_trip_us)
{
    struct busy_time busy = capacity->busy;
    if (capacity->stage == TRIAL_DECIDED)
        return busy.us >= capacity->pause_us;
    if (capacity->stage == TRIAL_SETTLING)
        return busy.us >= max_u64(LEAST_STAGE_US, SETTLING_TRIPS * round_trip_us);
    return busy.us >= max_u64(LEAST_STAGE_US, MEASURING_TRIPS * round_trip_us) &&
           busy.bytes >= MEASURED_CHUNKS * capacity->limits.chunk * capacity->connections;
}

static void advance_trial(struct capacity *capacity, uint64_t round_trip_us)
{
    struct busy_time busy = capacity->busy;
    if (capacity->limits.connections == 1 || !stage_is_over(capacity, round_trip_us))
        return;
    capacity->busy = (struct busy_time){0};
    if (capacity->stage == TRIAL_DECIDED)
        capacity->connections = 1;
    if (capacity->stage == TRIAL_MEASURING)
        capacity->stage = judge(capacity, (double)busy.bytes / (double)busy.us, round_trip_us);
    else
        capacity->stage = capacity->stage == TRIAL_SETTLING ? TRIAL_MEASURING : TRIAL_SETTLING;
}

void capacity_on_credit(struct capacity *capacity, uint64_t bytes, uint64_t round_trip_us,
                        uint64_t now_us)
{
    count_busy_time(capacity, bytes, now_us);
    capacity->acknowledged += bytes;
    if (capacity->timed_end != 0 && capacity->acknowledged >= capacity->timed_end) {
        uint64_t took_us = max_u64(max_u64(now_us - capacity->timed_at_us, round_trip_us), 1);
        capacity->fitting = capacity->timed_bytes * WINDOW_TRIPS * round_trip_us / took_us;
        capacity->timed_end = 0;
    }
    advance_trial(capacity, round_trip_us);
}

void capacity_on_loss(struct capacity *capacity, uint64_t bytes)
{
    capacity->acknowledged += bytes;
    capacity->timed_end = 0;
}

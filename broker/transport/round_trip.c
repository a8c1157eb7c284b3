#include "broker/transport/round_trip.h"

enum {
    /* A route that has become longer is believed after one or two of these. */
    PERIOD_US = 20000000,
    /* A longer one tells of a frozen process, and must not stretch the time-outs. */
    LONGEST_US = 1500000,
};

bool link_round_trip_hear(struct link_round_trip *trip, const struct envelope *envelope,
                          uint64_t now_us)
{
    if (envelope->echo_us != 0 && envelope->echo_us <= now_us &&
        now_us - envelope->echo_us <= LONGEST_US) {
        uint64_t sample = max_u64(now_us - envelope->echo_us, 1);
        if (now_us >= trip->period_end_us) {
            trip->least_before_us = trip->least_us == 0 ? sample : trip->least_us;
            trip->least_us = sample;
            trip->period_end_us = now_us + PERIOD_US;
        }
        trip->least_us = min_u64(trip->least_us, sample);
    }
    if ((uint64_t)envelope->at_us < trip->their_us)
        return false;
    trip->their_us = (uint64_t)envelope->at_us;
    trip->arrived_us = now_us;
    return true;
}

uint64_t link_round_trip_echo(const struct link_round_trip *trip, uint64_t now_us)
{
    return trip->their_us == 0 ? 0 : trip->their_us + (now_us - trip->arrived_us);
}

uint64_t link_round_trip_us(const struct link_round_trip *trip)
{
    return min_u64(trip->least_us, trip->least_before_us);
}

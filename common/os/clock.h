/* clock.h: real clocks and random ids, for drivers. State machines are handed theirs. */
#ifndef PACE_COMMON_OS_CLOCK_H
#define PACE_COMMON_OS_CLOCK_H

#include "common/util/util.h"

/* Monotonic. */
uint64_t clock_now_ms(void);
uint64_t clock_now_us(void);

/* Seconds since 1970. */
double clock_wall_seconds(void);

/* The time-out for poll() that ends at `deadline_ms`, which may be NEVER. */
int clock_timeout(uint64_t deadline_ms);

/* Never 0. */
uint64_t random_id(void);

#endif

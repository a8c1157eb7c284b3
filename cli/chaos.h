/* chaos.h: `paceline run --chaos`: killing and freezing the run's own processes at random. */
#ifndef PACE_CLI_CHAOS_H
#define PACE_CLI_CHAOS_H

#include "cli/display.h"

struct frozen;

/* Zeroed but for the interval, which is 0 for no chaos. */
struct chaos {
    uint64_t interval_ms, strike_at_ms;
    struct frozen *frozen;
    uint32_t frozen_count;
};

/* Strikes a process of the display's status if it is time. Returns when to call it again. */
uint64_t chaos_advance(struct chaos *chaos, struct display *display);

/* Lets the frozen go on, and strikes no more. */
void chaos_end(struct chaos *chaos);

#endif

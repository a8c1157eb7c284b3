#include "common/os/clock.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/random.h>
#include <time.h>

uint64_t clock_now_us(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

uint64_t clock_now_ms(void)
{
    return clock_now_us() / 1000;
}

double clock_wall_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

int clock_timeout(uint64_t deadline_ms)
{
    if (deadline_ms == NEVER)
        return -1;
    uint64_t now = clock_now_ms();
    return deadline_ms <= now ? 0 : (int)min_u64(deadline_ms - now, INT_MAX);
}

uint64_t random_id(void)
{
    uint64_t id = 0;
    if (getentropy(&id, sizeof id) != 0)
        id = (uint64_t)(clock_wall_seconds() * 1e9) * 0x9e3779b97f4a7c15U;
    return id == 0 ? 1 : id;
}
